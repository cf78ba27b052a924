"""Whether what is written to a folder outlives the container that this rank runs in."""

import os
from pathlib import Path

import psutil

from hvdtrain.errors import UserError

ENROOT_LOCK = "/.lock"  # mounted in each of its containers; Pyxis leaves no variable to know them by
IN_MEMORY = ("tmpfs", "ramfs")


def require_lasting(run_dir: Path) -> None:
    """Pyxis deletes a container after its step, with all that was written outside the host's mounts."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    file_systems = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    if ENROOT_LOCK not in file_systems:
        return
    path = run_dir.resolve()
    mount_point = max(filter(path.is_relative_to, file_systems), key=len, default="/")
    if mount_point == "/" or file_systems[mount_point] in IN_MEMORY:
        raise UserError(
            f"{run_dir} lies inside the container, so its checkpoints would vanish when the job ends. "
            "Choose a --run-dir in a mounted folder, or mount this one: MOUNTS=FOLDER:FOLDER sbatch slurm/pyxis.sh ..."
        )
