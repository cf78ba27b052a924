"""--compile, through torch's real compiler."""

import pytest

from tests.support.gpus import WITH_OWN_GPU
from tests.support.jobs import PYTHON, assert_same, summary, train_many, weights

pytestmark = pytest.mark.ci
SETTINGS = {
    "model": "tests.support.models:residual",
    "global_batch_size": 32,
    "batch_size": 8,  # two micro-batches a rank
    "max_steps": 6,
    "lr": 0.05,
    "scale_lr": False,
    "warmup_epochs": 0,
    "precision": "fp32",
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.hardware)])
def test_two_ranks_train_as_they_do_in_eager_mode(device, digits, tmp_path):
    base = SETTINGS | {"data_dir": digits, "device": device}
    runs = [
        base | {"run_dir": "eager"},
        base | {"run_dir": "start", "max_steps": 0},
        base | {"run_dir": "run", "compile": True},
    ]
    variables = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "kernels", "NVIDIA_TF32_OVERRIDE": 0}
    job = train_many(2, runs, python=WITH_OWN_GPU if device == "cuda" else [PYTHON], env=variables)
    assert summary()["world_size"] == 2 and list(tmp_path.glob("kernels/fxgraph/*")), job.output
    assert_same(weights(), weights("eager"), 1e-4)
    assert all(
        (weights()[name] - start).abs().max() > 1e-3 for name, start in weights("start").items() if start.dim() > 1
    )
