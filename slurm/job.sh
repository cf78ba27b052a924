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

# For a container. Modules name the host's compilers and packages, which would come before the image's own.
# Of PYTHONPATH, only the project's own folders stay. IMAGE_PYTHONPATH names more.
forget_host_software() {
    local folder folders own=${IMAGE_PYTHONPATH:-}
    IFS=: read -ra folders <<<"${PYTHONPATH:-}"
    for folder in "${folders[@]}"; do
        [[ $folder != /* || $folder/ == "$PWD"/* ]] && own+=${own:+:}$folder
    done
    unset CC CXX PYTHONHOME PYTHONPATH
    [[ -z $own ]] || export PYTHONPATH=$own
}

# Runs a command to its end: again after a fault, on the nodes that are left, and in a new allocation where it must.
# Signals reach the ranks as files in HVDTRAIN_JOB_DIR: srun and mpirun would die of one that came while they start.
# hvdtrain/runtime/supervision/batch_script.py says what each file there means.
run_job() {
    local command=() min_nodes='' code guard='' advanced='' cancelled='' began=$SECONDS
    take_min_nodes "$@" || return 2
    export HVDTRAIN_JOB_DIR=${HVDTRAIN_JOB_DIR:-$PWD/runs/.job-${SLURM_JOB_ID:-$HOSTNAME-$$}}
    export HVDTRAIN_RETRY=0 SLURM_KILL_BAD_EXIT=1
    export SLURM_OOM_KILL_STEP=0 # or a site's OOMKillStep ends the survivors with the rank that ran out of memory
    mkdir -p "$HVDTRAIN_JOB_DIR" || return 2
    rm -f "$HVDTRAIN_JOB_DIR"/{next-start,requeue,stop-*}
    trap 'touch "$HVDTRAIN_JOB_DIR/stop-time_limit"' USR1
    trap 'cancelled=yes; touch "$HVDTRAIN_JOB_DIR/stop-signal"' TERM INT USR2
    export_end_time
    start_guard
    has_note history && plan_next_start

    while true; do
        rm -f "$HVDTRAIN_JOB_DIR"/{exit-code,out-of-time,advanced,run-dir,bad-hosts,host-*}
        run_ranks
        has_note advanced && advanced=yes
        case $code in 0 | 2 | 75 | 126 | 127) break ;; esac
        # If Slurm ended the ranks, its signal to this script may still be on the way.
        [[ -n $cancelled ]] || is_ending || is_preempted && break
        plan_next_start --code="$code" --seconds=$((SECONDS - began)) || break
    done

    [[ -n $guard ]] && kill "$guard" 2>/dev/null
    end_job
    return "$code"
}

# Runs the command once, and sets `code` to the ranks' own exit code.
run_ranks() {
    local child reaper='' line=("${command[@]}")
    # As in `hvdtrain launch`: when a rank dies the others live on to save, and srun is ended once they have.
    if [[ ${line[0]} == srun* && " ${line[*]} " == *" hvdtrain train "* ]]; then
        line=("${line[0]}" --kill-on-bad-exit=0 --no-kill --wait=200 "${line[@]:1}")
        reaper=wanted
    fi
    start_ranks "${line[@]}" &
    child=$!
    if [[ -n $reaper ]]; then
        end_after_failure "$child" &>/dev/null &
        reaper=$!
    fi
    # A trapped signal ends `wait` early, and the job goes on.
    while wait "$child"; code=$?; kill -0 "$child" 2>/dev/null; do :; done
    [[ -n $reaper ]] && kill "$reaper" 2>/dev/null
    if has_note exit-code; then
        code=$(<"$HVDTRAIN_JOB_DIR/exit-code")
    elif [[ -n $reaper && $code == 0 ]] && has_note run-dir; then
        code=1 # such an srun does not count the tasks of a dead node as failed
    fi
}

# NFS remembers for up to a minute that a file was absent, unless its folder is listed.
has_note() {
    ls "$HVDTRAIN_JOB_DIR" >/dev/null && [[ -e $HVDTRAIN_JOB_DIR/$1 ]]
}

# A rank that is frozen or cut off never leaves.
end_after_failure() {
    until has_note exit-code && grep -qx '[12]' "$HVDTRAIN_JOB_DIR/exit-code"; do sleep 1; done
    sleep 3 && kill "$1" && sleep 10 && kill -KILL "$1"
}

# Sets `min_nodes` from that flag, and `command` to the other words.
take_min_nodes() {
    while (($#)); do
        case $1 in
            --min-nodes=*) min_nodes=${1#*=}; min_nodes=${min_nodes:-empty} ;;
            --min-nodes) min_nodes=${2:-empty}; shift ;;
            *) command+=("$1") ;;
        esac
        shift
    done
    local nodes=${SLURM_JOB_NUM_NODES:-0}
    [[ -z $min_nodes ]] && return
    [[ $min_nodes =~ ^[1-9][0-9]{0,8}$ ]] && ((min_nodes <= nodes)) && return
    echo "hvdtrain: error: --min-nodes is $min_nodes, and the job has $nodes from Slurm. Give from 1 to that many." >&2
    return 1
}

# Asks hvdtrain, whose rules `hvdtrain launch` follows too. Fails unless the ranks are to start.
plan_next_start() {
    local word ask=() flags=("$@" ${min_nodes:+"--min-nodes=$min_nodes"})
    rm -f "$HVDTRAIN_JOB_DIR/next-start"
    if [[ -n ${SLURM_JOB_NODELIST:-} ]]; then
        flags+=(--nodes="$SLURM_JOB_NODELIST" --tasks="${SLURM_TASKS_PER_NODE:-}" --answering="$(answering_nodes)")
    fi
    for word in "${command[@]}"; do
        ask+=("$word")
        [[ $word == hvdtrain ]] && break
    done
    if [[ ${ask[0]} == srun* && $word == hvdtrain ]]; then # it may be in a container, so reach it as the ranks do
        (side_step "${ask[0]}" --nodes=1 --ntasks=1 ${SLURMD_NODENAME:+"--nodelist=$SLURMD_NODENAME"} \
            "${ask[@]:1}" next-start "${flags[@]}")
    else
        (hvdtrain next-start "${flags[@]}")
    fi
    has_note next-start
}

# Call it in a subshell. It becomes the command, with the variables that were planned for it.
start_ranks() {
    local setting name all_nodes=${SLURM_JOB_NUM_NODES:-1} all_tasks=${SLURM_NTASKS:-1}
    if [[ -e $HVDTRAIN_JOB_DIR/next-start ]]; then
        export SLURM_OVERLAP=1 # a step keeps its cores until Slurm has noticed that one of its nodes is dead
        while IFS= read -rd '' setting; do
            name=${setting%%=*}
            [[ $name == HVDTRAIN_* || -n ${!name:-} ]] && export "${setting?}"
        done <"$HVDTRAIN_JOB_DIR/next-start"
        [[ -z ${SLURM_GPUS:-} ]] || share_gpus "$all_nodes" "$all_tasks"
    fi
    [[ -n ${HVDTRAIN_NODES:-} && $1 == srun* ]] && set -- "$1" --nodelist="$HVDTRAIN_NODES" "${@:2}"
    become "$@"
}

# --gpus is a count for the whole job, of $1 nodes and $2 tasks. A step that names no GPUs gets that count, and so
# fails on fewer nodes. A step that overlaps another also spreads such a count wrongly.
share_gpus() {
    local count=${SLURM_GPUS##*:}
    local kind=${SLURM_GPUS%"$count"}
    if ((count == $1 * ${SLURM_GPUS_ON_NODE:-0})); then
        export SLURM_GPUS_PER_NODE=$kind$SLURM_GPUS_ON_NODE
        unset SLURM_GPUS
    else
        export SLURM_GPUS=$kind$((count * ${SLURM_NTASKS:-1} / $2))
        unset SLURM_OVERLAP
    fi
}

# The same for an srun line that runs beside the ranks, without the job's counts of tasks and GPUs.
side_step() {
    unset "${!SLURM_NTASKS@}" "${!SLURM_GPUS@}" "${!SLURM_TRES@}" SLURM_NPROCS
    export SLURM_OVERLAP=1 SLURM_KILL_BAD_EXIT=0
    export SLURM_GRES=none NVIDIA_VISIBLE_DEVICES=void # the second keeps Enroot from looking for a GPU
    become "$@"
}

become() {
    declare -F "$1" >/dev/null || exec "$@"
    "$@"
}

# Prints node=host for each node that runs a task in time. Slurm itself takes minutes to notice a dead one.
answering_nodes() {
    local nodes node listed
    listed=$(job_fact NodeList)
    mapfile -t nodes < <(scontrol show hostnames "${listed:-$SLURM_JOB_NODELIST}")
    call_nodes "${nodes[@]}" && return
    for node in "${nodes[@]}"; do call_nodes "$node" & done
    wait
}

call_nodes() (
    local IFS=,
    # shellcheck disable=SC2016 # each node expands it
    side_step timeout --signal=KILL 15 srun --mpi=none --nodelist="$*" --nodes=$# --ntasks=$# \
        sh -c 'echo "$SLURMD_NODENAME=$(uname -n)"' </dev/null
) 2>/dev/null

# A folder may be a node's own, and a container does not start where the source of a mount is missing.
make_on_all_nodes() (
    local count=${SLURM_JOB_NUM_NODES:-1}
    side_step timeout --signal=KILL 30 srun --mpi=none --nodes="$count" --ntasks="$count" mkdir -p "$1" </dev/null
) 2>/dev/null

# Under --no-kill, Slurm keeps a job running although its script's node has died. The other nodes watch for that.
start_guard() {
    local others=$((${SLURM_JOB_NUM_NODES:-1} - 1))
    [[ -n ${SLURMD_NODENAME:-} ]] && ((others)) || return 0
    side_step srun --mpi=none --no-kill --exclude="$SLURMD_NODENAME" --nodes=$others --ntasks=$others --export=ALL \
        bash -c "$(declare -f job_fact guard_node); guard_node \"\$@\"" guard "$this_job" "$SLURMD_NODENAME" \
        </dev/null &> >(report_guard) &
    guard=$!
}

# Reads the guard's output. What srun says once the guard is up concerns only its end.
report_guard() {
    trap '' USR1 USR2 PIPE
    local line said=''
    while IFS= read -r line; do
        [[ $line == guarding ]] && exec cat >/dev/null
        said+=" $line"
    done
    [[ $said == *error* ]] || return 0
    echo "hvdtrain: WARNING: the step that watches this script's node did not start:$said" \
        "If $SLURMD_NODENAME dies, the job will sit idle until you run: scontrol requeue $this_job" >&2
}

# The guards take turns, so Slurm is asked every 20 s however many there are.
guard_node() {
    local this_job=$1 listed nodes
    trap '' USR1 USR2
    echo guarding
    sleep $((20 * (SLURM_PROCID + 1)))
    until listed=$(job_fact NodeList) && nodes=$(scontrol show hostnames "$listed") && ! grep -qxF "$2" <<<"$nodes"; do
        sleep $((20 * SLURM_NTASKS))
    done
    [[ $(job_fact Requeue) == 0 ]] && exec scancel "$this_job"
    scontrol requeue Incomplete "$this_job"
}

# Requeues the job if it should come back, and then keeps what its next start must know.
end_job() {
    local why=''
    if [[ -n $this_job && $code != [02] ]] && ! is_ending; then
        if is_preempted; then # before 24.05, Slurm would not bring back a job that left within its grace time
            why=preempted
        elif [[ -z $cancelled && -e $HVDTRAIN_JOB_DIR/requeue ]]; then
            why='too few nodes'
        elif [[ -z $cancelled && -n $advanced ]]; then
            [[ -e $HVDTRAIN_JOB_DIR/out-of-time ]] && why='out of time'
            [[ -e $HVDTRAIN_JOB_DIR/stop-time_limit && $code != 75 ]] && why='a fault, and no time to start again'
        fi
    fi
    rm -f "$HVDTRAIN_JOB_DIR"/{exit-code,out-of-time,run-dir,bad-hosts,next-start,requeue,host-*,stop-*}
    if [[ -n $why ]]; then
        echo "hvdtrain: $why; requeueing job $this_job."
        requeue_job || echo "hvdtrain: Slurm refused. Submit it again with the same --run-dir."
    fi
    [[ -e $HVDTRAIN_JOB_DIR/history ]] && is_requeued && return
    rm -f "$HVDTRAIN_JOB_DIR"/{advanced,history,left-out}
    rmdir "$HVDTRAIN_JOB_DIR" 2>/dev/null
}

# Only a waiting job's excluded nodes can change. They stay as they are if the partition could not spare the others.
requeue_job() (
    trap '' TERM # which the requeue sends
    local before excluded='' spare
    [[ -e $HVDTRAIN_JOB_DIR/left-out ]] && excluded=$(<"$HVDTRAIN_JOB_DIR/left-out")
    scontrol requeue Incomplete "$this_job" || return
    [[ -n $excluded ]] || return 0
    before=$(job_fact ExcNodeList) && excluded+=,$before
    spare=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format=%N | sort -u |
        grep -cvxFf <(scontrol show hostnames "$excluded"))
    ((spare < SLURM_JOB_NUM_NODES)) || scontrol update JobId="$this_job" ExcNodeList="$excluded" || true
)

# One field of `scontrol show job`. Fails where it has no value, or Slurm does not answer.
job_fact() {
    [[ -n $this_job && $(scontrol show job "$this_job" 2>/dev/null) =~ [[:space:]]$1=([^[:space:]]+) ]] || return 1
    case ${BASH_REMATCH[1]} in None | '(null)') return 1 ;; *) echo "${BASH_REMATCH[1]}" ;; esac
}

is_preempted() { job_fact PreemptTime >/dev/null; }
is_requeued() { (($(job_fact Restarts || echo 0) > ${SLURM_RESTART_COUNT:-0})); }
is_ending() { [[ $(job_fact JobState || echo RUNNING) != RUNNING ]]; }

# Slurm sets this itself from 23.02 on.
export_end_time() {
    [[ -n ${SLURM_JOB_ID:-} && -z ${SLURM_JOB_END_TIME:-} ]] || return 0
    SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs="$this_job" --format=%e | head -n 1)
    export SLURM_JOB_END_TIME
}
