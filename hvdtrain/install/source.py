"""Horovod's source release: fetched, checked, and patched for current compilers and torch."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from hvdtrain.errors import UserError, missing_path
from hvdtrain.files import atomic_write, cache_dir

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
ARCHIVE = f"horovod-{VERSION}.tar.gz"

# (file, text, replacement)
PATCHES = [
    # torch's headers need C++20.
    ("CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("horovod/torch/CMakeLists.txt", "CMAKE_CXX_STANDARD 14", "CMAKE_CXX_STANDARD 20"),
    ("horovod/common/ops/cuda/CMakeLists.txt", "CMAKE_CUDA_STANDARD 11", "CMAKE_CUDA_STANDARD 17"),
    # From GCC 13 on, other standard headers no longer bring these in.
    ("CMakeLists.txt", "-pthread -fPIC -Wall", "-pthread -fPIC -w -include cstdint -include stdexcept"),
    # Debug information only slows the build.
    ("CMakeLists.txt", '"-O2" "-O3" CMAKE_CXX_FLAGS', '"-O2 -g" "-O3" CMAKE_CXX_FLAGS'),
    # Gloo's data would go to whatever the host's name resolves to, and not by HOROVOD_GLOO_IFACE.
    (
        "horovod/common/gloo/gloo_context.cc",
        "  }\n\n  attr device_attr;\n  device_attr.iface = gloo_iface_;",
        "  }\n\n  attr device_attr;\n  device_attr.iface = global_context.gloo_iface_;",
    ),
    # Nodes and containers that have only the driver lack the unversioned name.
    ("horovod/torch/cuda_util.cc", 'dlopen("libcuda.so"', 'dlopen("libcuda.so.1"'),
    # CMake 4 refuses projects that claim to work with CMake 2.
    ("third_party/gloo/CMakeLists.txt", "VERSION 2.8.12", "VERSION 3.5"),
]
# A CUDA build of torch, beside any toolkit at all, would otherwise force a CUDA build of Horovod.
CPU_PATCHES = [
    ("CMakeLists.txt", "\nif(CMAKE_CUDA_COMPILER)", "\nif(FALSE)"),
    ("cmake/Modules/FindPytorch.cmake", 'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)', "set(Pytorch_CUDA FALSE)"),
]


def obtain(local_file: Path | None) -> Path:
    """The checked archive: the user's file, the cached one, or a download from the index that pip is set to."""
    if local_file is not None:
        if not local_file.is_file():
            raise missing_path("--source", local_file)
        if not _is_release(local_file):
            raise UserError(f"{local_file} is not PyPI's {ARCHIVE} (sha256 {SHA256}). Download it again.")
        return local_file
    cached = cache_dir() / "horovod" / ARCHIVE
    if not (cached.is_file() and _is_release(cached)):
        _download(cached)
    return cached


def unpack(archive: Path, folder: Path, with_cuda: bool) -> Path:
    with tarfile.open(archive) as tar:
        tar.extraction_filter = lambda member, _: member  # the checksum vouches for it
        tar.extractall(folder)
    tree = folder / f"horovod-{VERSION}"
    for name, old, new in PATCHES + ([] if with_cuda else CPU_PATCHES):
        text = (tree / name).read_text()
        assert old in text, f"{name} has no {old!r}"
        (tree / name).write_text(text.replace(old, new))
    return tree


def _is_release(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == SHA256


def _download(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # With the hash in a requirements file, pip checks it before it runs the archive's setup.py.
        requirements = Path(folder, "requirements.txt")
        requirements.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
        options = ["--no-deps", "--no-build-isolation", "--no-binary=horovod", "--dest", folder, "-r", requirements]
        pip = subprocess.run([sys.executable, "-m", "pip", "download", *map(str, options)], capture_output=True)
        if pip.returncode:
            reason = "\n".join(pip.stderr.decode(errors="replace").strip().splitlines()[-3:])
            raise UserError(
                f"pip could not download {ARCHIVE}:\n{reason}\n"
                f"Fetch it from PyPI on another machine, and run: hvdtrain install-horovod --source {ARCHIVE}"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as file, Path(folder, ARCHIVE).open("rb") as downloaded:
            shutil.copyfileobj(downloaded, file)
