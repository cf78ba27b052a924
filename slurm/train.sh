#!/bin/bash
# sbatch --gpus-per-node=1 slurm/train.sh [flags of train.py]
# sbatch --gpus-per-node=1 slurm/train.sh my_script.py [its arguments]
# Any training: it brings no recipe, and asks for no GPU. `hvdtrain tune` prints the options of sbatch that suit a run.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=4:00:00
# With one # less, the job also fits shorter gaps in the queue. Slurm then refuses a --time that is shorter still.
##SBATCH --time-min=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# module load openmpi cuda

# Slurm runs a spooled copy of this file, so ask it where the original lies.
script=$(scontrol show job "${SLURM_JOB_ID:?submit this script with sbatch}" | sed -n 's/^ *Command=//p' | head -n 1)
here=$(dirname "${script%%.sh *}")
[[ -f $here/job.sh ]] || here=$SLURM_SUBMIT_DIR/slurm
# shellcheck source=slurm/job.sh
source "$here/job.sh" || exit 2
run_job hvdtrain launch "$@"
