"""Runs a script on a rank as though its GPU were its own, so that one GPU can test NCCL between ranks.

NCCL lets ranks share a GPU if it takes them for different hosts, and then joins them by sockets on loopback.
"""

import os
from types import SimpleNamespace

import torch

from hvdtrain.runtime.ranks.launcher import detect
from tests.support.gpus import run_as_python_would

rank, properties_of = detect().rank, torch.cuda.get_device_properties


def with_own_uuid(device=None):
    real = properties_of(device)
    return SimpleNamespace(
        **{name: getattr(real, name) for name in dir(real) if name[0] != "_"} | {"uuid": f"own-{rank}"}
    )


if torch.cuda.device_count() < detect().size:
    os.environ |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_SOCKET_IFNAME": "=lo"}
    torch.cuda.get_device_properties = with_own_uuid
run_as_python_would()
