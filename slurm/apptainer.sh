#!/bin/bash
# IMAGE=hvdtrain.sif APPTAINER_BIND=/data sbatch slurm/apptainer.sh --data-dir /data/imagenet [more flags]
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

# These are chosen on each node. Uncomment one to overrule it; `hvdtrain doctor` checks it.
# export NCCL_SOCKET_IFNAME==ib0 NCCL_IB_HCA==mlx5_0:1,mlx5_1:1 NCCL_DEBUG=INFO
# export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^openib OMPI_MCA_btl_tcp_if_include=ib0

# Slurm runs a spooled copy of this file, so ask it where the original lies.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -n 1)
here=$(dirname "${script%%.sh *}")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
# shellcheck source=slurm/job.sh
source "$here/job.sh" || exit 2
default_recipe resnet50.yaml "$@"
forget_host_software
image=${IMAGE:-$project/hvdtrain.sif}
signals_all='^ProctrackType *= proctrack/linuxproc|^SignalChildrenProcesses *= yes'
if [[ ! -d $image ]] && grep -qiE "$signals_all" <(scontrol show config); then
    echo "hvdtrain: WARNING: on scancel or preemption, this Slurm also ends the process that serves $image, so the" \
        "ranks cannot save. Unpack it, and name the folder in IMAGE: apptainer build --sandbox FOLDER $image" >&2
fi
in_container=(apptainer exec --nv --bind "$PWD" "$image")
# The ranks meet over Gloo, so the image's MPI need not match the cluster's. NCCL is the same either way.
run_ranks hvdtrain "$rank_command" "${recipe[@]}" "$@"
