# docker build -f docker/Dockerfile -t hvdtrain .
# docker build -f docker/Dockerfile -t hvdtrain:cpu --build-arg VARIANT=cpu .
ARG VARIANT=cuda
ARG CUDA_BUILD_BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
ARG CUDA_BASE=nvidia/cuda:13.0.1-base-ubuntu24.04
ARG CPU_BASE=debian:12.11-slim

# The base's release fixes Open MPI, PMIx and rdma-core. torch's version fixes NCCL, which Horovod shares with it.
FROM ${CUDA_BUILD_BASE} AS cuda-tools
ENV NCCL_OPTION=--nccl
FROM ${CPU_BASE} AS cpu-tools
ENV NCCL_OPTION=--no-nccl
FROM ${CUDA_BASE} AS cuda-runtime
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
FROM ${CPU_BASE} AS cpu-runtime

FROM ${VARIANT}-tools AS torch
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates cmake g++ libopenmpi-dev make openmpi-bin python3-dev python3-venv \
    && python3 -m venv /opt/hvdtrain
ARG TORCH="torch==2.14.1 torchvision==0.29.1"
# The second line has what Horovod's setup.py needs.
RUN /opt/hvdtrain/bin/pip install --no-cache-dir ${TORCH} \
    && /opt/hvdtrain/bin/pip install --no-cache-dir cffi cloudpickle packaging psutil pyyaml "setuptools>=69" wheel

FROM torch AS package
COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY slurm /src/slurm
COPY hvdtrain /src/hvdtrain
RUN /opt/hvdtrain/bin/pip install --no-cache-dir /src \
    && /opt/hvdtrain/bin/hvdtrain install-horovod ${NCCL_OPTION} --prepare /horovod

# This stage takes only Horovod's patched source and its build script, and is cached for as long as they are the same.
FROM torch AS horovod
COPY --from=package /horovod /horovod
# Each compiler takes up to 2 GiB.
ARG COMPILERS=4
RUN CMAKE_BUILD_PARALLEL_LEVEL=${COMPILERS} sh /horovod/build.sh

FROM package AS build
COPY --from=horovod /horovod/*.whl /wheels/
# install-horovod finds this build installed. It adds the MNIST sample, and tests an allreduce.
RUN /opt/hvdtrain/bin/pip install --no-index --no-deps /wheels/*.whl \
    && /opt/hvdtrain/bin/hvdtrain install-horovod ${NCCL_OPTION}

FROM ${VARIANT}-runtime
# --compile builds code at run time, and so needs a compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ ibverbs-providers libibverbs1 librdmacm1 openmpi-bin python3 python3-dev \
    && rm -rf /var/lib/apt/lists/*
# Nothing is written below /: the cache falls back to /tmp, and torch needs a name for a uid that has none.
ENV PATH=/opt/hvdtrain/bin:$PATH \
    CC=gcc \
    CXX=g++ \
    PYTHONNOUSERSITE=1 \
    USER=hvdtrain
WORKDIR /work
CMD ["hvdtrain", "--help"]
COPY --from=build /opt/hvdtrain /opt/hvdtrain
