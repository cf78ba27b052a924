#!/usr/bin/env bash
# Runs the offline kit (./run kit) on a GPU host: benchmarks/gpu.sh [--no-gpu] [STEP...]
#   build     a Python environment on top of the host's, and Horovod; kept for the next time
#   test      the GPU tests
#   speed     ResNet-50 beside tuned PyTorch, at passes of 256 and 32, in bf16 and fp16
#   compiled  the same with --compile, in bf16
#   loading   JPEG decoding on the cores, and on the GPU
# Without a step it runs them all. Logs and figures go to $RESULTS, by default results/ in the kit.
# --no-gpu rehearses the steps on a simulated device and on CPUs. PYTHON names the Python that has torch.
set -euo pipefail
results=$(realpath -m "${RESULTS:-$(dirname "$0")/../results}")
cd "$(dirname "$0")/.."
host_python=${PYTHON:-python3}
export HVDTRAIN_OFFLINE=1 HVDTRAIN_CACHE=$PWD/kit/cache PATH=$PWD/kit/env/bin:$PATH PYTHONUNBUFFERED=1

fail() { echo "$*" >&2 && exit 2; }

build() {
    if [[ ! -e kit/env/ready ]]; then
        rm -rf kit/env
        # A venv cannot inherit from another, so the host's packages come in by a path file.
        local inherited own
        inherited=$("$host_python" -c 'import sys; [print(f"import site; site.addsitedir({p!r})") for p in sys.path if p]')
        "$host_python" -m venv --without-pip kit/env
        hash -r
        own=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        printf '%s\n' "$PWD" "$inherited" >"$own/host.pth"
        python -m pip install --quiet --no-index --no-deps --no-compile --ignore-installed kit/wheels/*.whl
        touch kit/env/ready
    fi
    # Building for this GPU alone is quicker.
    HOROVOD_BUILD_CUDA_CC_LIST=$generation python -m hvdtrain install-horovod --nccl --source kit/horovod-*.tar.gz
    python -m hvdtrain doctor --run-dir "$results"
}

# The other test files import packages that the kit lacks, and the host's pytest plugins may not fit ours.
run_tests() {
    local files
    mapfile -t files < <(grep -rlE 'mark\.(gpu|hardware)' tests --include='test_*.py')
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 python -m pytest -p xdist.plugin -n "$((1 + $(nproc) / 3))" -q -m gpu "${files[@]}"
}

run_step() {
    case $1 in
    build) build ;;
    test) run_tests ;;
    speed) python -m benchmarks.device kit/images --rounds 2 "${small[@]}" ;;
    compiled) python -m benchmarks.device kit/images --compile --precisions bf16 --rounds 1 "${small[@]}" ;;
    loading) python -m benchmarks.decoding kit/images ;;
    esac
}

small=()
if [[ ${1:-} == --no-gpu ]]; then
    shift
    generation=90 small=(--side 32 --passes 4 --precisions fp32 --steps 2 --rounds 1)
fi
(($#)) || set -- build test speed compiled loading
for step; do
    [[ $step =~ ^(build|test|speed|compiled|loading)$ ]] || { sed -n '2,9s/^# //p' benchmarks/gpu.sh && exit 2; }
done
[[ -d kit/wheels ]] || fail "This runs inside an unpacked kit. Make one with: ./run kit FILE IMAGES"
[[ $1 == build || -e kit/env/ready ]] || set -- build "$@"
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
    set +e # in a condition, the step's own commands would not stop at an error
    (set -e && run_step "$step") 2>&1 | tee "$results/$step.log"
    code=$?
    set -e
    echo "$step: exit code $code after $((SECONDS - began)) s" | tee -a "$results/steps.log"
    ((code == 0)) || worst=$code
    [[ $code == 0 || $step != build ]] || break
done
exit "$worst"
