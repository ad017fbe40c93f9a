# The two deployments of one job. `headrace deploy JOB...` fills this in for each job, adds its schedule, and
# also creates the pools and automations beside this file. By hand, once the pools exist:
#
#   HEADRACE_NAME=support-bot HEADRACE_JOB=/srv/job.yaml HEADRACE_STORE=/srv/store \
#     prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml

# The flows come from the installed package, so there is no code to pull.
pull: []

deployments:
  - name: "{{ $HEADRACE_NAME }}"
    entrypoint: headrace.flows.pipeline.pipeline
    tags: [headrace]
    parameters:
      job: "{{ $HEADRACE_JOB }}"
      store: "{{ $HEADRACE_STORE }}"
      train_deployment: "headrace-train/{{ $HEADRACE_NAME }}"
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool:
      name: cpu
      job_variables: &heartbeat {env: {PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30", DO_NOT_TRACK: "1"}}

  - name: "{{ $HEADRACE_NAME }}"
    entrypoint: headrace.flows.pipeline.train
    tags: [headrace]
    parameters:
      job: "{{ $HEADRACE_JOB }}"
      store: "{{ $HEADRACE_STORE }}"
    # Training can outlive a pipeline that has crashed. The next one then waits for it.
    concurrency_limit: {limit: 1, collision_strategy: ENQUEUE}
    work_pool: {name: gpu, job_variables: *heartbeat}
