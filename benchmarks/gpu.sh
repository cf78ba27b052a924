#!/usr/bin/env bash
# Runs the offline kit (./run kit) on a GPU host: benchmarks/gpu.sh [--no-gpu] [STEP...]
#   speed     ResNet-50 from JPEGs beside tuned PyTorch at 256 a micro-batch, in bf16 and fp16; decoding; then 32
#   test      the GPU tests, beginning with those that only real hardware can run
#   compiled  ResNet-50 with --compile, at 256 a micro-batch, in bf16 and fp16
# Without a step it runs those three. Each stands alone, and ends after $STEP_SECONDS (570). Two of their parts are:
#   build     installs the kit's Horovod, or builds one where that does not load, and runs the doctor
#   loading   JPEG decoding on the cores, and on the GPU
# Results are written as they come, to $RESULTS: by default results/ in the kit.
# --no-gpu rehearses the steps on a simulated device and on CPUs. PYTHON names the Python that has torch.
set -euo pipefail
results=$(realpath -m "${RESULTS:-$(dirname "$0")/../results}")
cd "$(dirname "$0")/.."
host_python=${PYTHON:-python3}
export HVDTRAIN_OFFLINE=1 HVDTRAIN_CACHE=$PWD/kit/cache PYTHONUNBUFFERED=1

fail() { echo "$*" >&2 && exit 2; }

# Runs a command for as long as the step may still take.
in_time() {
    local left=$((deadline - SECONDS))
    ((left > 0)) || return 124
    timeout --kill-after=5 "$left" "$@"
}

environment() {
    if [[ ! -e kit/env/ready ]]; then
        rm -rf kit/env
        # A venv cannot inherit from another, so the host's packages come in by a path file.
        local inherited own
        inherited=$("$host_python" -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p]')
        "$host_python" -m venv --without-pip kit/env
        own=$(kit/env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        printf '%s\n' "$PWD" "$inherited" >"$own/host.pth"
        install kit/wheels/*.whl
        touch kit/env/ready
    fi
    export PATH=$PWD/kit/env/bin:$PATH
}

install() { kit/env/bin/python -m pip install --quiet --no-index --no-deps --no-compile --ignore-installed "$@"; }

horovod() {
    [[ -e kit/env/has-horovod ]] || install_carried_horovod || compile_horovod
    touch kit/env/has-horovod
}

doctor() { in_time python -m hvdtrain doctor --run-dir "$results"; }

install_carried_horovod() {
    [[ -e kit/horovod/sm_$generation ]] || return
    install kit/horovod/*.whl || return
    in_time python -c 'from hvdtrain.install.build import prove; prove(mpi=False, nccl=True)'
}

compile_horovod() {
    local code=0
    echo "The kit carries no Horovod that loads here, so one is built."
    # Building for this GPU alone is quicker.
    HOROVOD_BUILD_CUDA_CC_LIST=$generation in_time \
        python -m hvdtrain install-horovod --rebuild --nccl --source kit/horovod-*.tar.gz || code=$?
    cat kit/cache/horovod/*/build.log >"$results/horovod.log" 2>/dev/null || true
    return "$code"
}

# The other test files import packages that the kit lacks, and the host's pytest plugins may not fit ours.
run_tests() {
    local files
    mapfile -t files < <(grep -rlE 'mark\.(gpu|hardware)' tests --include='test_*.py')
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 in_time \
        python -m pytest -p xdist.plugin -n "$((2 + $(nproc) / 4))" -v --tb=short -m "$1" "${files[@]}"
}

resnet() { in_time python -m benchmarks.device kit/images --rounds 1 "$@" "${rehearsal[@]}"; }

loading() { in_time python -m benchmarks.decoding kit/images --rounds 1; }

# A part that fails does not keep the later ones from giving their results.
run_step() {
    local code=0
    environment
    case $1 in
    speed)
        resnet --passes 256 || code=$?
        loading || code=$?
        resnet --passes 32 --precisions bf16 || code=$?
        ;;
    test)
        horovod
        doctor || code=$?
        run_tests hardware || code=$?
        run_tests 'gpu and not hardware' || code=$?
        ;;
    compiled) resnet --compile --passes 256 ;;
    build)
        horovod
        doctor
        ;;
    loading) loading ;;
    esac
    return "$code"
}

rehearsal=()
if [[ ${1:-} == --no-gpu ]]; then
    shift
    generation=90
    rehearsal=(--side 32 --passes 4 --precisions fp32 --steps 2)
fi
(($#)) || set -- speed test compiled
for step; do
    [[ $step =~ ^(build|test|speed|compiled|loading)$ ]] || { sed -n '2,10s/^# //p' benchmarks/gpu.sh && exit 2; }
done
[[ -d kit/wheels ]] || fail "This runs inside an unpacked kit. Make one with: ./run kit FILE IMAGES"
# Without a GPU the tests would pass on the simulated device, and so seem to have run on a real one.
generation=${generation:-$("$host_python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU. Check nvidia-smi, and ask Slurm for --gpus-per-node; or rehearse with --no-gpu.")
print("%d%d" % torch.cuda.get_device_capability())')}

mkdir -p "$results"
worst=0
for step; do
    began=$SECONDS
    deadline=$((began + ${STEP_SECONDS:-570}))
    set +e # in a condition, the step's own commands would not stop at an error
    (set -e && run_step "$step") 2>&1 | tee "$results/$step.log"
    code=$?
    set -e
    ((code != 124)) || echo "$step: out of time; what it had measured is in $results/$step.log"
    echo "$step: exit code $code after $((SECONDS - began)) s" | tee -a "$results/steps.log"
    ((code == 0)) || worst=$code
done
exit "$worst"
