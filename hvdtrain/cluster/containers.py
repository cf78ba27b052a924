"""Whether what is written to a folder outlives the container that this rank runs in."""

import os
from pathlib import Path

import psutil

from hvdtrain.errors import UserError

PYXIS_SIGNS = ("pyxis_container_image", "pyxis_container_name")  # Slurm names a variable after each plugin's option
IN_MEMORY = ("tmpfs", "ramfs")


def require_lasting(run_dir: Path) -> None:
    """Pyxis deletes a container after its step, with all that was written outside the host's mounts."""
    if not any(name.lower().endswith(PYXIS_SIGNS) for name in os.environ):
        return
    path = run_dir.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    topmost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    if topmost is None or topmost.mountpoint == "/" or topmost.fstype in IN_MEMORY:
        raise UserError(
            f"{run_dir} lies inside the container, so its checkpoints would vanish when the job ends. "
            "Choose a --run-dir in a mounted folder, or mount this one: MOUNTS=FOLDER:FOLDER sbatch slurm/pyxis.sh ..."
        )
