"""Runs a script on a rank as though its GPU were its own, so that one GPU can test NCCL between ranks.

NCCL lets ranks share a GPU if it takes them for different hosts, and then joins them by sockets on loopback.
"""

import os
import runpy
import sys
from types import SimpleNamespace

import torch

rank, properties_of = os.environ["OMPI_COMM_WORLD_RANK"], torch.cuda.get_device_properties


def with_own_uuid(device=None):
    real = properties_of(device)
    return SimpleNamespace(**{name: getattr(real, name) for name in dir(real) if name[0] != "_"} | {"uuid": rank})


if torch.cuda.device_count() < int(os.environ["OMPI_COMM_WORLD_SIZE"]):
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "=lo"}
    torch.cuda.get_device_properties = with_own_uuid
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
