# Two Kubernetes pools. Put in your images and your store's address, and then:
#
#   headrace deploy job.yaml --store s3://team/store --pools deployments/kubernetes/pools.yaml
#
# Each pod also gets the variables of the Kubernetes Secret `headrace`, if there is one, such as AWS_ACCESS_KEY_ID.
cpu:
  name: kubernetes-cpu
  type: kubernetes
  image: headrace:cpu
  resources: {cpu: 4, memory: 16Gi}
gpu:
  name: kubernetes-gpu
  type: kubernetes
  image: headrace:cuda
  resources: {cpu: 8, memory: 64Gi, gpu: 1}
  variables:
    tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
