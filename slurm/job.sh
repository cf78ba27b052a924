# shellcheck shell=bash
# What the templates share. They source this file, and then call run_job with the command that starts the ranks.

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# One task of an array shares its plain id with the whole array.
this_job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
this_job=${this_job:-${SLURM_JOB_ID:-}}

# The Python that has hvdtrain: HVDTRAIN_PYTHON, the project's .venv, the one that ran `hvdtrain init`, or PATH's.
hvdtrain() {
    local python=${HVDTRAIN_PYTHON:-}
    [[ -z $python && -x $project/.venv/bin/python ]] && python=$project/.venv/bin/python
    [[ -z $python && -f $project/slurm/python-path ]] && python=$(<"$project/slurm/python-path")
    PYTHONPATH=$project${PYTHONPATH:+:$PYTHONPATH} exec "${python:-python3}" -m hvdtrain "$@"
}

# Sets `recipe` to the flags that name the file $1, unless the other arguments name their own: the two would merge.
default_recipe() {
    local word
    recipe=(--config "$1")
    for word in "${@:2}"; do
        # shellcheck disable=SC2034 # the templates read it
        case $word in --config | --config=*) recipe=() ;; esac
    done
}

# Under --gpus-per-task, srun would hide each task's GPU from the others, where NCCL cannot reach it.
srun_without_gpu_binding() {
    if [[ ${SLURM_TRES_BIND:-} == *gpu:per_task* ]]; then # from Slurm 23.11
        set -- --gpu-bind=none "$@"
    elif [[ -n ${SLURM_GPUS_PER_TASK:-} || ${SLURM_TRES_PER_TASK:-} == *gpu* ]]; then
        # Before it, that flag clears CUDA_VISIBLE_DEVICES, and so would offer the ranks other jobs' GPUs.
        unset SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
    fi
    exec srun "$@"
}

# Runs a command to its end. Requeues at the time limit, and tries again after a crash, but never after bad input.
# Signals reach the ranks as files in HVDTRAIN_JOB_DIR: srun and mpirun would die of one that came while they start.
# hvdtrain/cluster/supervision/batch_script.py says what each file there means.
run_job() {
    local code child cancelled=''
    export HVDTRAIN_JOB_DIR=${HVDTRAIN_JOB_DIR:-$PWD/runs/.job-${SLURM_JOB_ID:-$HOSTNAME-$$}}
    export HVDTRAIN_RETRY=0 SLURM_KILL_BAD_EXIT=1
    mkdir -p "$HVDTRAIN_JOB_DIR" || return 2
    rm -f "$HVDTRAIN_JOB_DIR"/{advanced,stop-*}
    trap 'touch "$HVDTRAIN_JOB_DIR/stop-time_limit"' USR1
    trap 'cancelled=yes; touch "$HVDTRAIN_JOB_DIR/stop-signal"' TERM INT USR2
    export_end_time

    while true; do
        rm -f "$HVDTRAIN_JOB_DIR"/{exit-code,out-of-time,run-dir,host-*}
        "$@" &
        child=$!
        # A trapped signal ends `wait` early, and the job goes on.
        while wait "$child"; code=$?; kill -0 "$child" 2>/dev/null; do :; done
        ls "$HVDTRAIN_JOB_DIR" >/dev/null # makes NFS show what the ranks wrote
        [[ -s $HVDTRAIN_JOB_DIR/exit-code ]] && code=$(<"$HVDTRAIN_JOB_DIR/exit-code")
        case $code in 0 | 2 | 75 | 126 | 127) break ;; esac
        [[ -n $cancelled ]] && break
        ((HVDTRAIN_RETRY++ < ${HVDTRAIN_MAX_RETRIES:-2})) || break
        echo "hvdtrain: the job failed with exit code $code; retry $HVDTRAIN_RETRY of ${HVDTRAIN_MAX_RETRIES:-2}."
        sleep 3 # if scancel ended the ranks, its signal to this script is on the way
        [[ -n $cancelled ]] && break
    done

    local requeue=''
    [[ -e $HVDTRAIN_JOB_DIR/out-of-time && -e $HVDTRAIN_JOB_DIR/advanced && -z $cancelled ]] && requeue=$this_job
    rm -f "$HVDTRAIN_JOB_DIR"/{exit-code,out-of-time,advanced,run-dir,host-*,stop-*}
    rmdir "$HVDTRAIN_JOB_DIR" 2>/dev/null
    if [[ -n $requeue ]]; then
        echo "hvdtrain: out of time; requeueing job $requeue."
        scontrol requeue "$requeue" || echo "hvdtrain: Slurm refused. Submit it again with the same --run-dir."
    fi
    return "$code"
}

# Slurm sets this itself from 23.02 on.
export_end_time() {
    [[ -n ${SLURM_JOB_ID:-} && -z ${SLURM_JOB_END_TIME:-} ]] || return 0
    SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$this_job" --format=%e | head -n 1)
    export SLURM_JOB_END_TIME
}
