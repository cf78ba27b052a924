# shellcheck shell=bash
# What the templates share. They source this file, and then call run_job or run_ranks.

project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# One task of an array shares its plain id with the whole array.
this_job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
this_job=${this_job:-${SLURM_JOB_ID:-}}
# What comes between srun and a program to run it in a container. With it, the host needs no hvdtrain and no Python.
in_container=()

# The Python that has hvdtrain: HVDTRAIN_PYTHON, the project's .venv, the one that ran `hvdtrain init`, or PATH's.
hvdtrain() {
    local python=${HVDTRAIN_PYTHON:-}
    [[ -z $python && -x $project/.venv/bin/python ]] && python=$project/.venv/bin/python
    [[ -z $python && -f $project/slurm/python-path ]] && python=$(<"$project/slurm/python-path")
    # The shipped scripts of an installed hvdtrain lie inside its package.
    [[ -f $project/__init__.py ]] || export PYTHONPATH=$project${PYTHONPATH:+:$PYTHONPATH}
    exec "${python:-python3}" -m hvdtrain "$@"
}

# Sets `recipe` to the flags that name the file $1, unless the other arguments name their own: the two would merge.
# A script of the user's needs none. `rank_command` is the command of hvdtrain that runs one rank of either.
# shellcheck disable=SC2034 # the templates read both
default_recipe() {
    local word
    recipe=(--config "$1")
    rank_command="train"
    for word in "${@:2}"; do
        case $word in
            --config | --config=*)
                recipe=()
                return
                ;;
            -m | [!-]*.py)
                recipe=()
                rank_command="exec"
                return
                ;;
        esac
    done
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

# Runs a command that starts the ranks, such as `hvdtrain launch`, to its end: again after a fault, on the nodes that
# are left, and in a new allocation where it must.
run_job() { run_supervised '' "$@"; }

# The same for the command of one rank. srun starts it as `hvdtrain launch` would, in the container if there is one.
run_ranks() { run_supervised --srun "${in_container[@]}" "$@"; }

# `hvdtrain supervise` watches the ranks and decides on restarts. This script does what takes Slurm's programs.
# Signals reach the ranks as files in HVDTRAIN_JOB_DIR: srun and mpirun would die of one that came while they start.
# hvdtrain/runtime/supervision/batch_script.py says what each file there means.
run_supervised() {
    local srun_flag=$1 command=() min_nodes='' code='' child='' child_code='' guard='' advanced='' cancelled=''
    take_min_nodes "${@:2}" || return 2
    export HVDTRAIN_JOB_DIR=$PWD/runs/.job-${SLURM_JOB_ID:-$HOSTNAME-$$}
    export HVDTRAIN_RETRY=0
    local log=/proc/$$/fd/1
    if [[ -n $this_job && -f $log ]]; then
        HVDTRAIN_JOB_LOG=$(readlink "$log") && export HVDTRAIN_JOB_LOG
    fi
    mkdir -p "$HVDTRAIN_JOB_DIR" || return 2
    rm -f "$HVDTRAIN_JOB_DIR"/stop-*
    : >"$HVDTRAIN_JOB_DIR/variables"
    # A signal may also come when the folder has gone, as that of our own requeue does.
    trap 'touch "$HVDTRAIN_JOB_DIR/stop-time_limit" 2>/dev/null' USR1
    trap 'cancelled=yes; touch "$HVDTRAIN_JOB_DIR/stop-signal" 2>/dev/null' TERM INT HUP USR2
    trap : PIPE # from an answer to a supervisor that has died
    export_end_time
    start_guard
    serve_supervisor
    [[ -n $code ]] || go_on_without_supervisor
    [[ -z $guard ]] || kill "$guard" 2>/dev/null || true
    end_job
    return "$code"
}

# Sets `code` to the ranks' exit code, unless the supervisor dies.
serve_supervisor() {
    local request
    # It waits for a first line, since bash forgets the descriptors of a coprocess that has ended.
    coproc supervisor { read -r && start_supervisor; }
    local requests=${supervisor[0]} answers=${supervisor[1]}
    echo >&"$answers"
    while read -ra request -u "$requests" 2>/dev/null; do
        answer_request "${request[@]}"
    done
}

# Sets `code`. The ranks go on training, although nothing will restart them after a fault.
go_on_without_supervisor() {
    if [[ -z $child && -n $srun_flag ]]; then
        echo "hvdtrain: error: \`hvdtrain supervise\` ended before it had started the ranks. See the lines above." >&2
        code=2
        return
    fi
    echo "hvdtrain: WARNING: \`hvdtrain supervise\` has ended, so no restart will follow a fault." \
        "It needs hvdtrain on this host, or a container in in_container." >&2
    if [[ -z $child ]]; then
        start_ranks "${command[@]}" &
        child=$!
    fi
    while is_running "$child"; do wait "$child" || true; done # a trapped signal ends `wait` early
    collect_child
    code=$child_code
}

start_supervisor() {
    local name arguments=(supervise ${srun_flag:+"$srun_flag"} ${min_nodes:+"--min-nodes=$min_nodes"})
    # A step has values of its own for these.
    for name in SLURM_{JOB_NODELIST,TASKS_PER_NODE,CPUS_PER_TASK,GPUS_PER_TASK,TRES_PER_TASK,TRES_BIND,MPI_TYPE}; do
        arguments+=("$name=${!name:-}")
    done
    if ((${#in_container[@]} == 0)); then
        hvdtrain "${arguments[@]}"
    else
        side_step srun --mpi=none --export=ALL --nodes=1 --ntasks=1 ${SLURMD_NODENAME:+"--nodelist=$SLURMD_NODENAME"} \
            "${in_container[@]}" hvdtrain "${arguments[@]}"
    fi
}

# hvdtrain/commands/supervise.py makes the requests, and waits for a line in answer to each.
answer_request() {
    local answer=''
    case ${1:-} in
        start)
            start_ranks "${@:2}" "${command[@]}" &
            child=$!
            ;;
        poll)
            if ! is_running "$child"; then
                collect_child
                answer=$child_code
            fi
            ;;
        signal) kill "-$2" "$child" 2>/dev/null || true ;;
        is-ending) if is_ending || is_preempted; then answer=yes; fi ;;
        nodes) answer=$(answering_nodes | tr '\n' ' ') ;;
        finish) code=$2 ;;
        *) # no request: a container or a task prolog may print lines too
            echo "$*"
            return
            ;;
    esac
    echo "$answer" >&"$answers" || true
}

is_running() { kill -0 "$1" 2>/dev/null; }

# For a command that has ended. Sets `child_code`.
collect_child() {
    child_code=0
    wait "$child" || child_code=$?
    if has_note advanced; then advanced=yes; fi
}

# NFS remembers for up to a minute that a file was absent, unless its folder is listed.
has_note() {
    ls "$HVDTRAIN_JOB_DIR" >/dev/null && [[ -e $HVDTRAIN_JOB_DIR/$1 ]]
}

# Sets `min_nodes` from that flag, and `command` to the other words.
take_min_nodes() {
    while (($#)); do
        case $1 in
            --min-nodes=*)
                min_nodes=${1#*=}
                min_nodes=${min_nodes:-empty}
                ;;
            --min-nodes)
                min_nodes=${2:-empty}
                shift
                ;;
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

# Call it in a subshell. It becomes the command, with the variables that the supervisor has chosen.
start_ranks() {
    local setting all_nodes=${SLURM_JOB_NUM_NODES:-1} all_tasks=${SLURM_NTASKS:-}
    while IFS= read -rd '' setting; do
        export "${setting?}"
    done <"$HVDTRAIN_JOB_DIR/variables"
    [[ -n $all_tasks ]] || unset SLURM_NTASKS SLURM_NPROCS # srun starts one task a node for such a job
    if ((HVDTRAIN_RETRY > 0)) || [[ -n ${HVDTRAIN_NODES:-} ]]; then
        export SLURM_OVERLAP=1 # a step keeps its cores until Slurm has noticed that one of its nodes is dead
        [[ -z ${SLURM_GPUS:-} ]] || divide_gpus "$all_nodes" "${all_tasks:-1}"
    fi
    if [[ -n ${HVDTRAIN_NODES:-} && -z $srun_flag ]]; then
        # shellcheck disable=SC2317,SC2329 # for an srun line of the user's own
        srun() { command srun --nodelist="$HVDTRAIN_NODES" "$@"; }
    fi
    become "$@"
}

# --gpus is a count for the whole job, of $1 nodes and $2 tasks. A step that names no GPUs gets that count, and so
# fails on fewer nodes. A step that overlaps another also spreads such a count wrongly.
divide_gpus() {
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

# Becomes an srun line that runs beside the ranks, without the job's counts of tasks and GPUs.
side_step() {
    unset "${!SLURM_NTASKS@}" "${!SLURM_GPUS@}" "${!SLURM_TRES@}" SLURM_NPROCS SLURM_LABELIO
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

# Requeues the job if it should come back, and then keeps what its next attempt must know.
end_job() {
    local why
    why=$(reason_to_requeue)
    if [[ -n $why ]]; then
        echo "hvdtrain: $why; requeueing job $this_job."
        requeue_job && return
        echo "hvdtrain: Slurm refused. Submit it again with the same --run-dir."
    fi
    is_requeued && return
    rm -rf "$HVDTRAIN_JOB_DIR"
}

# Prints nothing if the job should end.
reason_to_requeue() {
    [[ -n $this_job && $code != [02] ]] || return 0
    is_ending && return 0
    if has_note script-began && ! has_note resumes; then # it would start again from nothing
        return 0
    elif is_preempted; then # before 24.05, Slurm would not bring back a job that left within its grace time
        echo preempted
    elif [[ -n $cancelled ]]; then
        return 0
    elif has_note requeue; then
        echo 'too few nodes'
    elif [[ -z $advanced ]]; then
        return 0
    elif has_note stop-time_limit && ((code != 75)); then
        echo 'a fault, and no time to start again'
    elif has_note out-of-time; then
        echo 'out of time'
    fi
}

# Only a waiting job's excluded nodes can change. They stay as they are if the partition would have too few others.
requeue_job() (
    trap '' TERM # which the requeue sends
    local before excluded='' others
    [[ -e $HVDTRAIN_JOB_DIR/left-out ]] && excluded=$(<"$HVDTRAIN_JOB_DIR/left-out")
    scontrol requeue Incomplete "$this_job" || return
    [[ -n $excluded ]] || return 0
    before=$(job_fact ExcNodeList) && excluded+=,$before
    others=$(sinfo --noheader --Node --partition="$SLURM_JOB_PARTITION" --format=%N | sort -u |
        grep -cvxFf <(scontrol show hostnames "$excluded"))
    ((others < SLURM_JOB_NUM_NODES)) || scontrol update JobId="$this_job" ExcNodeList="$excluded" || true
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
