#!/usr/bin/env bash
# Everything that needs a GPU, in one command and without a network: the Horovod build, the GPU tests, the benchmark.
#   benchmarks/gpu.sh CLASS_FOLDERS horovod-0.28.1.tar.gz
# The active Python must already have torch and this project's other requirements.
set -euo pipefail
data=$(realpath "${1:?name class folders of JPEGs}")
archive=$(realpath "${2:?name the source archive of Horovod}")
cd "$(dirname "$0")/.."
export HVDTRAIN_OFFLINE=1

# Without a GPU the tests would skip, and so seem to pass.
generation=$(python -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit("torch sees no GPU. Check nvidia-smi, and ask Slurm for --gpus-per-node.")
print("%d%d" % torch.cuda.get_device_capability())')
# Building for this generation alone is quicker.
HOROVOD_BUILD_CUDA_CC_LIST=$generation python -m hvdtrain install-horovod --nccl --source "$archive"
code=0
python -m pytest -q -m gpu || code=$?
python -m benchmarks.resnet "$data" --peers "plain Horovod" "tuned DDP" limit
exit "$code"
