#!/bin/bash
# sbatch --array=1-3 --gpus-per-node=1 slurm/sweep.sh rates.txt [flags of train.py that the runs share]
# Task N adds the flags on line N of the file, such as --lr 0.01, and trains in runs/rates/N, or in N under --run-dir.
# Blank lines and comments are not counted, and a backslash continues a line.
# Submitting a task again resumes its run. `hvdtrain submit --sweep rates.txt` counts and checks the lines for you.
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
# shellcheck source=slurm/sweep_file.sh
source "$here/sweep_file.sh" || exit 2

refuse() { echo "hvdtrain: error: $*" >&2 && exit 2; }

# Sets `folder` to the last --run-dir among these flags, if there is one.
take_run_dir() {
    while (($#)); do
        case $1 in
        --run[-_]dir) folder=${2:-$folder} ;;
        --run[-_]dir=?*) folder=${1#*=} ;;
        esac
        shift
    done
}

# The first task to start copies the file, and all tasks read that copy, whatever has been edited since.
# A job's number means something only on its cluster.
use_frozen_copy() {
    [[ -n ${SLURM_CLUSTER_NAME:-} && -n ${SLURM_ARRAY_JOB_ID:-} ]] || return 0
    local frozen=$folder/.sweep-$SLURM_CLUSTER_NAME-$SLURM_ARRAY_JOB_ID.txt
    if [[ -f $file ]] && mkdir -p -- "$folder" && cp -p -- "$file" "$frozen.$SLURM_JOB_ID"; then
        mv -n -- "$frozen.$SLURM_JOB_ID" "$frozen"
        rm -f -- "$frozen.$SLURM_JOB_ID"
    fi
    [[ -f $frozen ]] && copy=$frozen
}

# So that `hvdtrain status` shows this task, even if it ends before hvdtrain has started.
record_task() {
    local record=$folder/$subfolder/logs/slurm-job-$this_job.json
    [[ -e $record ]] || { mkdir -p -- "${record%/*}" && echo "{\"job\": \"$this_job\"}" >"$record"; }
}

file=${1:-}
name=${file##*/}
[[ $name =~ ^(.+)\.[[:alpha:]]+$ ]] && name=${BASH_REMATCH[1]} # lr-0.1 has no suffix
folder=runs/$name
take_run_dir "${@:2}"
copy=$file
use_frozen_copy
[[ -f $copy && -r $copy ]] || refuse "Cannot read the sweep ${file@Q}. Name a file first, with each run's flags on a line."
mapfile -t lines < <(runs_of "$copy")
task=${SLURM_ARRAY_TASK_ID:-0}
((1 <= task && task <= ${#lines[@]})) || refuse "${file@Q} has ${#lines[@]} runs. Submit with --array=1-${#lines[@]}."
subfolder=$task
mapfile -d '' own < <(words_of "${lines[task - 1]}")
wait $! || { record_task; refuse "Run $task of ${file@Q} has a quote that is not closed."; }
if [[ ${own[0]:-} == --subfolder=?* ]]; then # `hvdtrain submit` writes it, for a fold
    subfolder=${own[0]#*=}
    own=("${own[@]:1}")
fi
take_run_dir "${own[@]}"
record_task
run_job hvdtrain launch "${@:2}" "${own[@]}" --run-dir "$folder/$subfolder"
