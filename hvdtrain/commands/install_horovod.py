"""Builds Horovod for the installed torch, with Gloo, and with Open MPI and NCCL where it finds them."""

import argparse
from collections.abc import Sequence

from hvdtrain.commands.arguments import Parser, path
from hvdtrain.runtime.supervision.stopping import StopSignals


def main(arguments: Sequence[str], signals: StopSignals) -> int:
    parser = Parser("install-horovod", __doc__)
    parser.add_argument(
        "--source", type=path, help="the file horovod-0.28.1.tar.gz, for a machine with no access to PyPI"
    )
    parser.add_argument("--nccl", action=argparse.BooleanOptionalAction, help="require NCCL, or build without it")
    parser.add_argument("--mpi", action=argparse.BooleanOptionalAction, help="require Open MPI, or build without it")
    parser.add_argument("--rebuild", action="store_true", help="compile even if a wheel is cached")
    parser.add_argument("--prepare", type=path, metavar="FOLDER", help="only write the patched source and a build.sh")
    options = parser.parse(arguments)
    from hvdtrain.data.downloads.mnist import install_sample
    from hvdtrain.install.build import install_horovod, prepare_build

    if options.prepare:
        prepare_build(options.prepare, options.source, options.nccl, options.mpi)
        return 0
    if not options.source:
        install_sample()
    install_horovod(options.source, options.nccl, options.mpi, options.rebuild)
    return 0
