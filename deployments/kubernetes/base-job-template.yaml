# The base job template of the Kubernetes pools that `headrace deploy` creates. Unlike Prefect's own, it can
# request GPUs, and has the shared memory that torch's ranks need.
variables:
  type: object
  properties:
    name: {title: Name, type: string}
    command: {title: Command, type: string}
    env: {title: Environment variables, anyOf: [{type: object}, {type: array}]}
    labels: {title: Labels, type: object, additionalProperties: {type: string}}
    namespace: {title: Namespace, type: string, default: default}
    service_account_name: {title: Service account, type: string}
    image: {title: Image, type: string}
    image_pull_policy: {title: Image pull policy, type: string, enum: [IfNotPresent, Always, Never], default: IfNotPresent}
    cpu_request: {title: CPU request, type: string}
    cpu_limit: {title: CPU limit, type: string}
    memory_request: {title: Memory request, type: string}
    memory_limit: {title: Memory limit, type: string}
    gpu_limit: {title: GPUs, type: string}
    node_selector: {title: Node selector, type: object, additionalProperties: {type: string}}
    tolerations: {title: Tolerations, type: array, items: {type: object}}
    env_secret: {title: The Secret with environment variables, type: string, default: headrace}
    finished_job_ttl: {title: Seconds to keep a finished job, type: integer, default: 86400}
    # A GPU node may have to start, and the image is large.
    pod_watch_timeout_seconds: {title: Seconds to wait for a pod, type: integer, default: 3600}

job_configuration:
  name: "{{ name }}"
  command: "{{ command }}"
  env: "{{ env }}"
  labels: "{{ labels }}"
  namespace: "{{ namespace }}"
  pod_watch_timeout_seconds: "{{ pod_watch_timeout_seconds }}"
  job_manifest:
    apiVersion: batch/v1
    kind: Job
    metadata: {generateName: "{{ name }}-", namespace: "{{ namespace }}", labels: "{{ labels }}"}
    spec:
      backoffLimit: 0 # an automation continues a run that has crashed
      ttlSecondsAfterFinished: "{{ finished_job_ttl }}"
      template:
        spec:
          parallelism: 1 # Prefect's worker insists on these two here
          completions: 1
          restartPolicy: Never
          serviceAccountName: "{{ service_account_name }}"
          nodeSelector: "{{ node_selector }}"
          containers:
            - name: prefect-job
              image: "{{ image }}"
              imagePullPolicy: "{{ image_pull_policy }}"
              args: "{{ command }}"
              env: "{{ env }}"
              envFrom: [{secretRef: {name: "{{ env_secret }}", optional: true}}]
              resources:
                requests: {cpu: "{{ cpu_request }}", memory: "{{ memory_request }}", nvidia.com/gpu: "{{ gpu_limit }}"}
                limits: {cpu: "{{ cpu_limit }}", memory: "{{ memory_limit }}", nvidia.com/gpu: "{{ gpu_limit }}"}
              volumeMounts: [{name: shared-memory, mountPath: /dev/shm}]
          volumes: [{name: shared-memory, emptyDir: {medium: Memory}}]
          tolerations: "{{ tolerations }}"
