# The two deployments of one job. `headrace deploy JOB...` fills this in for each job, adds its schedule, and
# also creates the pools and automations beside this file. By hand, once the pools exist:
#
#   HEADRACE_NAME=support-bot HEADRACE_JOB=/srv/job.yaml HEADRACE_STORE=/srv/store \
#     prefect --no-prompt deploy --all --prefect-file deployments/prefect.yaml

# The flows come from the installed package, so there is no code to pull.
pull: []

# There is no `concurrency_limit`. A server keeps its leases in memory by default, so a restart would end every
# running flow at its next renewal. Locks in the store keep runs from overlapping instead.
deployments:
  - name: "{{ $HEADRACE_NAME }}"
    entrypoint: headrace.flows.pipeline.pipeline
    tags: [headrace]
    parameters:
      job: "{{ $HEADRACE_JOB }}"
      store: "{{ $HEADRACE_STORE }}"
      train_deployment: "headrace-train/{{ $HEADRACE_NAME }}"
    work_pool:
      name: cpu
      job_variables: &variables
        env:
          DO_NOT_TRACK: "1"
          PREFECT_CLIENT_MAX_RETRIES: "8" # a request waits about eight minutes for a server that is away
          PREFECT_FLOWS_HEARTBEAT_FREQUENCY: "30"

  - name: "{{ $HEADRACE_NAME }}"
    entrypoint: headrace.flows.pipeline.train
    tags: [headrace]
    parameters:
      job: "{{ $HEADRACE_JOB }}"
      store: "{{ $HEADRACE_STORE }}"
    work_pool: {name: gpu, job_variables: *variables}
