#!/bin/bash
# sbatch --array=1-3 --gpus-per-node=1 slurm/sweep.sh rates.txt [flags of train.py that the runs share]
# Task N adds the flags on line N of the file, such as --lr 0.01, and trains in runs/rates/N, or in N under --run-dir.
# Blank lines and comments are not counted, and a backslash continues a line.
# Submitting a task again resumes its run.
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

# The file as plain lines, however an editor has saved it.
plain_text() {
    case $(od -An -tx1 -N2 <"$1") in
    ' ff fe' | ' fe ff') iconv -f UTF-16 -t UTF-8 ;;
    *) cat ;;
    esac <"$1" | LC_ALL=C sed -E -e 's/\xef\xbb\xbf|\xe2\x80\x8b|\r$|\x1a//g' -e 's/\xc2\xa0/ /g' -e 's/\r/\n/g'
}

# A line for each run. As in a shell, a # begins a comment at the start of a word, outside quotes.
runs_of() {
    local piece=$'([^[:space:]#"\'\\\\]|\\\\.|"[^"]*"|\'[^\']*\')'
    plain_text "$1" |
        LC_ALL=C sed -E -e '/^\s*#/d' -e "s/^((\s*$piece#*)*)\s+#.*/\1/" |
        LC_ALL=C sed -E -e ':join' -e '/\\\s*$/ { $!N; s/\\\s*(\n|$)/ /; b join; }' -e '/^\s*$/d'
}

file=${1:-}
[[ -f $file && -r $file ]] || refuse "Cannot read the sweep ${file@Q}. Name a file first, with each run's flags on a line."
mapfile -t lines < <(runs_of "$file")
task=${SLURM_ARRAY_TASK_ID:-0}
((1 <= task && task <= ${#lines[@]})) || refuse "${file@Q} has ${#lines[@]} runs. Submit with --array=1-${#lines[@]}."
# xargs reads quotes as a shell does, and expands nothing.
mapfile -d '' own < <(xargs printf '%s\0' <<<"${lines[task - 1]}")
wait $! || refuse "Run $task of ${file@Q} has a quote that is not closed."

flags=("${@:2}" "${own[@]}")
name=${file##*/}
[[ $name =~ ^(.+)\.[[:alpha:]]+$ ]] && name=${BASH_REMATCH[1]} # lr-0.1 has no suffix
folder=runs/$name
for at in "${!flags[@]}"; do
    case ${flags[at]} in
    --run[-_]dir) folder=${flags[at + 1]:-$folder} ;;
    --run[-_]dir=?*) folder=${flags[at]#*=} ;;
    esac
done
run_job hvdtrain launch "${flags[@]}" --run-dir "$folder/$task"
