"""This node's network as Linux describes it. Reads files and runs no program."""

import re
import socket
from dataclasses import dataclass
from ipaddress import IPv4Interface
from pathlib import Path

import psutil

from hvdtrain.files import read_kernel_file

ARPHRD_INFINIBAND = "32"
ARPHRD_LOOPBACK = "772"
# These have the same address on every node, or lead only to the node's own guests or service processor.
LOCAL_ONLY = re.compile(r"docker|br-|virbr|veth|cni|podman|lx[cd]br|flannel|cali|kube|vmnet|vboxnet|idrac|usb|enp.*u\d")


@dataclass(frozen=True)
class Interface:
    name: str
    address: IPv4Interface | None
    up: bool
    infiniband: bool
    loopback: bool
    megabits: int
    default_route: bool

    @property
    def usable(self) -> bool:
        return self.up and self.address is not None

    @property
    def reaches_other_nodes(self) -> bool:
        if not self.address or not self.up or self.loopback or self.address.ip.is_link_local:
            return False
        return self.default_route or not LOCAL_ONLY.match(self.name)

    @property
    def point_to_point(self) -> bool:
        """Its subnet holds only itself and a switch, as RoCE rails' often do."""
        return self.address is not None and self.address.network.prefixlen >= 30

    def __str__(self) -> str:
        address = self.address.ip if self.address else "no address"
        state = "" if self.up else ", down"
        return f"{self.name} ({address}{state})"


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    active: bool
    link_layer: str

    def __str__(self) -> str:
        return f"{self.device}:{self.number}"


@dataclass(frozen=True)
class Node:
    interfaces: tuple[Interface, ...]
    ports: tuple[Port, ...]  # InfiniBand and RoCE, which NCCL drives itself
    plugin_fabric: str | None  # EFA or Slingshot, which it reaches only through libfabric's plugin


def read_node(root: Path = Path("/"), addresses: dict[str, IPv4Interface] | None = None) -> Node:
    addresses = _addresses() if addresses is None else addresses
    routes = [line.split() for line in read_kernel_file(root / "proc/net/route").splitlines()]
    default_routes = {route[0] for route in routes if route[1] == "00000000"}
    interfaces = []
    for name in sorted({path.name for path in root.glob("sys/class/net/*/")} | set(addresses)):
        folder = root / "sys/class/net" / name
        kind = read_kernel_file(folder / "type")
        speed = read_kernel_file(folder / "speed")
        interfaces.append(
            Interface(
                name=name,
                address=addresses.get(name),
                up=read_kernel_file(folder / "operstate") in ("up", "unknown", ""),
                infiniband=kind == ARPHRD_INFINIBAND,
                loopback=kind == ARPHRD_LOOPBACK or name == "lo",
                megabits=int(speed) if speed.isdigit() else 0,
                default_route=name in default_routes,
            )
        )
    ports = []
    for folder in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        link_layer = read_kernel_file(folder / "link_layer")
        if link_layer not in ("InfiniBand", "Ethernet"):
            continue
        ports.append(
            Port(
                device=folder.parent.parent.name,
                number=int(folder.name),
                active=read_kernel_file(folder / "state").endswith(": ACTIVE"),
                link_layer=link_layer,
            )
        )
    return Node(tuple(interfaces), tuple(ports), _plugin_fabric(root))


def _plugin_fabric(root: Path) -> str | None:
    # EFA's devices are named efa_0 or after their PCI slot, so only the driver tells.
    uevents = root.glob("sys/class/infiniband/*/device/uevent")
    if any("DRIVER=efa" in read_kernel_file(path).split() for path in uevents):
        return "EFA"
    return "Slingshot" if any(root.glob("sys/class/cxi/cxi*")) else None


def _addresses() -> dict[str, IPv4Interface]:
    return {
        name: IPv4Interface(f"{address.address}/{address.netmask or 32}")
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET and ":" not in name
    }
