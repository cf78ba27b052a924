#!/bin/bash
# sbatch --array=1-3 --gpus-per-node=1 slurm/sweep.sh rates.txt [flags of train.py that the runs share]
# Task N adds the flags on line N of the file, such as --lr 0.01, and trains in runs/rates/N, or in N under --run-dir.
# Blank lines and comments are not counted. Submitting a task again resumes its run.
#SBATCH --job-name=sweep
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

refuse() { echo "hvdtrain: error: $*" >&2 && exit 2; }

file=${1:-}
[[ -f $file && -r $file ]] || refuse "Cannot read the sweep '$file'. Name a file first, with each run's flags on a line."
mapfile -t lines < <(sed -e '1s/^\xef\xbb\xbf//' -e 's/\r$//' -e '/^[[:space:]]*\(#\|$\)/d' <"$file")
task=${SLURM_ARRAY_TASK_ID:-0}
((1 <= task && task <= ${#lines[@]})) || refuse "$file has ${#lines[@]} runs. Submit with --array=1-${#lines[@]}."
# xargs reads quotes as a shell does, and expands nothing.
mapfile -d '' own < <(xargs printf '%s\0' <<<"${lines[task - 1]}")
wait $! || refuse "Run $task of $file has a quote that is not closed."

flags=("${@:2}" "${own[@]}")
name=${file##*/}
folder=runs/${name%.*}
for at in "${!flags[@]}"; do
    case ${flags[at]} in
    --run[-_]dir) folder=${flags[at + 1]:-$folder} ;;
    --run[-_]dir=?*) folder=${flags[at]#*=} ;;
    esac
done
run_job hvdtrain launch "${flags[@]}" --run-dir "$folder/$task"
