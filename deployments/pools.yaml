# The work pools of `headrace deploy`. Its --pools takes another file of this form, such as
# kubernetes/pools.yaml. A pool that exists already is left as it is, so it may be of another type.
cpu: {name: cpu}
gpu: {name: gpu}
