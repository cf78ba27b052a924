#!/bin/bash
# sbatch slurm/resnet50.sh --data-dir /data/imagenet [more flags of train.py]
# Keep one task for each GPU. Add --launcher mpirun to start the ranks with mpirun instead of srun.
#SBATCH --job-name=resnet50
# The job starts on the nodes that are free, and may come back from a requeue on others. Its result stays the same.
#SBATCH --nodes=1-2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
# An H100 wants 4,500 images/s, and a core decodes about 450 of ImageNet's JPEGs. The main thread, Horovod and NCCL's
# proxy each keep one more busy. Ask for fewer with a slower GPU, or with images that `hvdtrain pack` has shrunk.
#SBATCH --cpus-per-task=14
# Without this hint, a CPU may be one of a core's two hardware threads.
#SBATCH --hint=nomultithread
#SBATCH --time=4:00:00
# With one # less, the job also fits shorter gaps in the queue. Slurm then refuses a --time that is shorter still.
##SBATCH --time-min=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# module load openmpi cuda

# These are chosen on each node. Uncomment one to overrule it; `hvdtrain doctor` checks it.
# export NCCL_SOCKET_IFNAME==ib0 NCCL_IB_HCA==mlx5_0:1,mlx5_1:1 NCCL_DEBUG=INFO
# export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^openib OMPI_MCA_btl_tcp_if_include=ib0

# Slurm runs a spooled copy of this file, so ask it where the original lies.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -n 1)
here=$(dirname "${script%%.sh *}")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
# shellcheck source=slurm/job.sh
source "$here/job.sh" || exit 2
default_recipe "$project/configs/resnet50.yaml" "$@"
run_job hvdtrain launch "${recipe[@]}" "$@"
