# Headrace with llama.cpp and the extras for S3, documents, exports, QLoRA and music.
# Build it in the repository's root:
#
#   docker build --file deployments/Dockerfile --target cpu --tag headrace:cpu .
#   docker build --file deployments/Dockerfile --target cuda --tag headrace:cuda .

FROM mambaorg/micromamba:2.3.3 AS base
ARG MAMBA_DOCKERFILE_ACTIVATE=1
ENV PATH=/opt/conda/bin:$PATH DO_NOT_TRACK=1 PREFECT_SERVER_ANALYTICS_ENABLED=false
RUN micromamba install --yes --name base --override-channels --channel conda-forge \
        python=3.11 pip "llama.cpp=*=cpu*" \
    && micromamba clean --all --yes
WORKDIR /home/$MAMBA_USER

# pip's torch is a CUDA build of several gigabytes, so this image takes conda-forge's.
FROM base AS cpu
ARG MAMBA_DOCKERFILE_ACTIVATE=1
RUN micromamba install --yes --name base --override-channels --channel conda-forge pytorch-cpu=2.13.0 \
    && micromamba clean --all --yes
COPY --chown=$MAMBA_USER:$MAMBA_USER . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[s3,documents,gguf,onnx,quantize,music]" \
    && rm -r /tmp/source

# pip's torch brings the CUDA libraries, so the host needs only the driver. Triton needs a C compiler.
FROM base AS cuda
ARG MAMBA_DOCKERFILE_ACTIVATE=1
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN micromamba install --yes --name base --override-channels --channel conda-forge gcc \
    && micromamba clean --all --yes
COPY --chown=$MAMBA_USER:$MAMBA_USER . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/constraints.txt "/tmp/source[s3,documents,gguf,onnx,quantize,music]" \
    && rm -r /tmp/source
