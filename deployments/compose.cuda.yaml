# Trains on the machine's GPUs. Give it after compose.yaml, with a second --file.
services:
  gpu-worker:
    image: headrace:cuda
    pull_policy: build
    build: {context: .., dockerfile: deployments/Dockerfile, target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
