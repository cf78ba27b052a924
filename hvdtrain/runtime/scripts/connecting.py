"""The variables by which a plain Horovod script and a plain DDP script both find their other ranks."""

import os
import socket

from hvdtrain.runtime.network.choice import Choice
from hvdtrain.runtime.ranks.launcher import Launch, Meeting
from hvdtrain.runtime.ranks.rendezvous import Met
from hvdtrain.runtime.ranks.resources import cpu_quota

GLOO_SECONDS = 1800  # as long as DDP waits. Horovod's own 30 s would not outlast a slow import


def variables_for_script(launch: Launch, network: Choice, met: Met, address: str) -> dict[str, str]:
    """Every rank must call it."""
    host = met.hosts[met.rank]
    with socket.create_server((address, 0)) as probe:
        master_address, master_port = met.gather(probe.getsockname(), "master")[0]
    of_torch = {
        "RANK": met.rank,
        "WORLD_SIZE": launch.size,
        "LOCAL_RANK": met.hosts[: met.rank].count(host),
        "LOCAL_WORLD_SIZE": met.hosts.count(host),
        "MASTER_ADDR": master_address,
        "MASTER_PORT": master_port,
    }
    defaults = {
        "GLOO_SOCKET_IFNAME": network.interface.name,
        "HOROVOD_GLOO_TIMEOUT_SECONDS": GLOO_SECONDS,
        "OMP_NUM_THREADS": _own_cores(met),
    }
    chosen = of_torch | {name: value for name, value in defaults.items() if name not in os.environ}
    variables = network.variables | {name: str(value) for name, value in chosen.items()}
    if launch.meeting is not Meeting.HOROVOD:  # horovodrun has set those itself
        variables |= met.horovod_variables(uses_gloo=not launch.uses_mpi)
    return variables


def _own_cores(met: Met) -> int:
    """Ranks that may run on the same cores would each start a thread for every one of them."""
    cores = sorted(os.sched_getaffinity(0))
    place = [socket.gethostname(), cores[0]]
    sharing = met.gather(place, "cores").count(place)
    return max(1, int(min(len(cores), cpu_quota())) // sharing)
