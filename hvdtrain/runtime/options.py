"""All that the runtime needs to know of a job's settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hvdtrain.runtime.ranks.resources import has_gpu_driver


def runs_folder() -> Path:
    """Where a run goes without --run-dir."""
    return Path("runs").absolute()


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Each means what the setting of the same name does."""

    run_dir: Path | None = None
    device: str = "auto"
    memory_limit: int | None = None
    num_workers: int | Literal["auto"] = 0
    deterministic: bool = False
    interface: str | None = None
    host_allreduce: bool = False
    require_infiniband: bool = False
    time_limit_minutes: float | None = None
    checkpoint_minutes: float = 5
    log_steps: int | None = None
    progress: str = "auto"
    stall_timeout: float = 600
    start_timeout: float = 120
    profile: bool = False

    @property
    def expects_gpu(self) -> bool:
        """For what must be settled before torch is imported."""
        return self.device != "cpu" and has_gpu_driver()

    @property
    def wants_workers(self) -> bool:
        """Loading on threads would slow the launching of GPU kernels. On a CPU it costs nothing."""
        if self.num_workers == "auto":
            return self.expects_gpu
        return self.num_workers > 0
