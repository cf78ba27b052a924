"""Makes the offline kit: what a GPU host without a network needs for benchmarks/gpu.sh. ./run kit FILE IMAGES"""

import argparse
import platform
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.harness import PROJECT
from benchmarks.kit_horovod import Host, build_for
from hvdtrain.errors import UserError
from hvdtrain.files import atomic_write
from hvdtrain.install import source

MAX_BYTES = 25 * 2**20
PROJECT_PATHS = (
    "README.md",
    "pyproject.toml",
    "train.py",
    "benchmarks",
    "configs",
    "docs",
    "hvdtrain",
    "slurm",
    "tests",
)
# All that the GPU tests and benchmarks import, beyond torch, torchvision and what those two bring.
WHEELS = (
    "absl-py",
    "beautifulsoup4",
    "cffi",
    "cloudpickle",
    "execnet",
    "filelock",  # the one that came with torch may be too old
    "hypothesis",
    "iniconfig",
    "natsort",
    "packaging",
    "patch-ng",
    "platformdirs",
    "pluggy",
    "protobuf",
    "psutil",
    "pycparser",
    "pygments",
    "pytest",
    "pytest-xdist",
    "pyyaml",
    "safetensors",
    "simplejpeg",
    "sortedcontainers",
    "soupsieve",
    "tabulate",
    "tensorboard",
    "timm",
    "tqdm",
    "wheel",
)
HEADER_BYTES = 1024  # for each image, with a margin


def download_wheels(folder: Path, python: str, machine: str) -> list[Path]:
    platforms = [f"--platform={tag}_{machine}" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    pip = subprocess.run([sys.executable, "-m", "pip", "download", *options, *platforms, *WHEELS])
    if pip.returncode:
        raise UserError(f"pip could not fetch the wheels for Python {python} on {machine}; its reason is above.")
    return sorted(folder.glob("*.whl"))


def choose_images(images: list[Path], room: int) -> list[Path]:
    """As many as fit, evenly spread by size, so that decoding them costs what decoding them all would."""
    sizes = {image: image.stat().st_size + HEADER_BYTES for image in images}
    by_size = sorted(images, key=sizes.__getitem__)
    for count in range(min(len(images), room // HEADER_BYTES), 0, -1):
        chosen = [by_size[(2 * position + 1) * len(images) // (2 * count)] for position in range(count)]
        if sum(sizes[image] for image in chosen) <= room:
            return chosen
    raise UserError(f"None of the images fits into a kit of {MAX_BYTES // 2**20} MiB. Name smaller ones.")


def write_kit(target: Path, members: dict[str, Path]) -> None:
    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if "__pycache__" in member.name else member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with (
        atomic_write(target) as file,
        tarfile.open(fileobj=file, mode="w:gz", compresslevel=1, dereference=True) as tar,
    ):
        for name, path in members.items():
            tar.add(path, f"hvdtrain-kit/{name}", filter=anonymous)


def carried_horovod(host: Host, scratch: Path) -> dict[str, Path]:
    """The wheel, and a file whose name says which GPU it serves."""
    try:
        wheel = build_for(host)
    except UserError as error:
        print(f"The kit carries no built Horovod: {error}. The GPU host will take a few minutes to build it.")
        return {}
    marker = scratch / f"sm_{host.gpu}"
    marker.touch()
    return {f"kit/horovod/{file.name}": file for file in (wheel, marker)}


def make_kit(target: Path, image_folders: Path, host: Host) -> int:
    """Returns how many images it holds."""
    images = [path for path in image_folders.glob("*/*") if path.suffix.lower() in (".jpg", ".jpeg")]
    if not images:
        raise UserError(f"{image_folders} holds no class folders of JPEGs, such as ImageNet's train/.")
    with tempfile.TemporaryDirectory() as scratch:
        members = {name: PROJECT / name for name in PROJECT_PATHS}
        members[f"kit/{source.ARCHIVE}"] = source.obtain(None)
        wheels = download_wheels(Path(scratch), host.python, host.machine)
        members |= {f"kit/wheels/{wheel.name}": wheel for wheel in wheels}
        members |= carried_horovod(host, Path(scratch))
        without_images = Path(scratch, "kit")
        write_kit(without_images, members)
        candidates = sorted(images)[:: 1 + len(images) // 2000]
        chosen = choose_images(candidates, room=MAX_BYTES - without_images.stat().st_size)
        write_kit(target, members | {f"kit/images/{image.parent.name}/{image.name}": image for image in chosen})
    return len(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run kit", description=__doc__)
    parser.add_argument("file", type=Path, help="such as kit.tar.gz")
    parser.add_argument("images", type=Path, help="class folders of JPEGs, of which it takes as many as fit")
    parser.add_argument("--python", default="3.12", help="the GPU host's [%(default)s]")
    parser.add_argument("--machine", default=platform.machine(), help="the GPU host's [%(default)s]")
    parser.add_argument("--torch", default="2.11.0", help="the GPU host's [%(default)s]")
    parser.add_argument("--gpu", default="90", help="its GPU's compute capability, without the dot [%(default)s]")
    options = parser.parse_args()
    host = Host(options.python, options.machine, options.torch, options.gpu)
    try:
        count = make_kit(options.file, options.images, host)
    except (UserError, OSError) as error:
        parser.error(str(error))
    print(f"{options.file}: {options.file.stat().st_size / 2**20:.1f} MiB, with {count} images.")
    print("On the GPU host, unpack it and run: hvdtrain-kit/benchmarks/gpu.sh [speed|test|compiled]")


if __name__ == "__main__":
    main()
