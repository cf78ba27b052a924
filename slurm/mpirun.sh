#!/bin/bash
# slurm/mpirun.sh --hosts node1:8,node2:8 --data-dir /data/imagenet [more flags of train.py]
# For hosts without Slurm. They need ssh without a password, and this project at the same path.

# These are chosen on each node. Uncomment one to overrule it; `hvdtrain doctor` checks it.
# export NCCL_SOCKET_IFNAME==ib0 NCCL_IB_HCA==mlx5_0:1,mlx5_1:1 NCCL_DEBUG=INFO
# export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^openib OMPI_MCA_btl_tcp_if_include=ib0

# shellcheck source=slurm/job.sh
source "$(dirname "$0")/job.sh" || exit 2
default_recipe "$project/configs/resnet50.yaml" "$@"
hvdtrain launch --launcher mpirun "${recipe[@]}" --run-dir "runs/mpirun-$(date +%Y%m%d-%H%M%S)" "$@"
