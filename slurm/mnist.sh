#!/bin/bash
# sbatch slurm/mnist.sh [flags of train.py]
# A first job: four ranks on two nodes, or two on one, with no GPU needed.
#SBATCH --job-name=mnist
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=1
#SBATCH --time=0:20:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# module load openmpi

# These are chosen on each node. Uncomment one to overrule it; `hvdtrain doctor` checks it.
# export NCCL_SOCKET_IFNAME==ib0 NCCL_IB_HCA==mlx5_0:1,mlx5_1:1 NCCL_DEBUG=INFO
# export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^openib OMPI_MCA_btl_tcp_if_include=ib0

# Slurm runs a spooled copy of this file, so ask it where the original lies.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -n 1)
here=$(dirname "${script%%.sh *}")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
# shellcheck source=slurm/job.sh
source "$here/job.sh" || exit 2
default_recipe "$project/configs/mnist.yaml" "$@"
run_job hvdtrain launch "${recipe[@]}" "$@"
