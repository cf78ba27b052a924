"""Choosing interfaces and ports, on sysfs trees laid out as real nodes have them."""

from ipaddress import IPv4Interface
from pathlib import Path

import pytest

from hvdtrain import UserError
from hvdtrain.cluster.network import choose, launcher_options
from hvdtrain.cluster.node import read_node
from hvdtrain.cluster.site import read_site
from tests.support.samples import write_files

IB, ETHERNET = "InfiniBand", "Ethernet"
# Interfaces: address, state, Mb/s; the first has the default route. Ports: state, link layer, Gb/s, interface.
NODES = {
    "connectx-3": (
        {"eno1": ("10.1.0.5/16", "up", 1000), "docker0": ("172.17.0.1/16", "up", 10000), "eno2": (None, "down", -1)}
        | {"enp4s0d1": (None, "down", -1), "ib0": ("10.2.0.5/16", "up", 56000)},
        {"mlx4_0:1": ("4: ACTIVE", IB, 56, "ib0"), "mlx4_0:2": ("1: DOWN", ETHERNET, 10, "enp4s0d1")},
    ),
    "dgx": (
        {
            "enp226s0": ("10.1.0.5/24", "up", 1000),
            "enp97s0f0": ("10.3.0.5/24", "up", 100000),
            "ibp12s0": (None, "up", 200000),
        },
        {f"mlx5_{n}:1": ("4: ACTIVE", IB, 200, "") for n in (0, 1, 10)}
        | {"mlx5_4:1": ("4: ACTIVE", ETHERNET, 100, "enp97s0f0"), "mlx5_5:1": ("4: ACTIVE", IB, 100, "")},
    ),
    "roce": (
        {
            "eno1": ("10.1.0.5/24", "up", 1000),
            "bond0": ("10.4.0.5/24", "up", 200000),
            "virbr0": ("192.168.122.1/24", "up", -1),
        },
        {"mlx5_bond_0:1": ("4: ACTIVE", ETHERNET, 100, "")},
    ),
    "ethernet": (
        {
            "ens5": ("10.1.0.5/20", "up", -1),
            "br-4f2a": ("172.18.0.1/16", "up", 10000),
            "idrac": ("169.254.1.2/24", "unknown", -1),
        },
        {},
    ),
    "two-fabrics": (
        {"eth0": ("10.1.0.5/24", "up", 10000)},
        {"mlx5_0:1": ("4: ACTIVE", IB, 100, ""), "mlx5_1:1": ("4: ACTIVE", ETHERNET, 100, "")},
    ),
    "no-subnet-manager": (
        {"em1": ("10.1.0.5/24", "up", 10000), "ib0": ("10.2.0.5/24", "down", -1)},
        {"mlx5_0:1": ("2: INIT", IB, 2.5, "ib0")},
    ),
}


def node(name):
    interfaces, ports = NODES[name]
    files = {"proc/net/route": f"Iface\tDestination\tGateway\n{next(iter(interfaces))}\t00000000\t0100010A\n"}
    interfaces = interfaces | {"lo": ("127.0.0.1/8", "unknown", -1)}
    for each, (_, state, speed) in interfaces.items():
        kind = 772 if each == "lo" else 32 if each.startswith("ib") else 1
        files |= {
            f"sys/class/net/{each}/{k}": f"{v}\n" for k, v in {"type": kind, "operstate": state, "speed": speed}.items()
        }
    for port, (state, layer, rate, interface) in ports.items():
        device, number = port.split(":")
        values = {"state": state, "link_layer": layer, "rate": f"{rate} Gb/sec (4X)"}
        files |= {f"sys/class/infiniband/{device}/ports/{number}/{k}": f"{v}\n" for k, v in values.items()}
        files |= {f"sys/class/infiniband/{device}/device/net/{interface}/type": ""} if interface else {}
    addresses = {each: IPv4Interface(facts[0]) for each, facts in interfaces.items() if facts[0]}
    return read_node(write_files(Path(name), files), addresses)


def site(files=None, **variables):
    return read_site({"HOME": "site/home", **variables}, write_files(Path("site"), files or {}))


def choice(name="connectx-3", wanted=None, has_verbs=True, **settings):
    return choose(node(name), site(**settings), wanted, False, has_verbs)


@pytest.mark.parametrize(
    ("name", "interface", "ports", "transport"),
    [
        ("connectx-3", "ib0", "=mlx4_0:1", IB),
        ("dgx", "enp97s0f0", "=mlx5_0:1,mlx5_1:1,mlx5_10:1", IB),
        ("roce", "bond0", "=mlx5_bond_0:1", "RoCE"),
        ("ethernet", "ens5", None, "TCP"),
        ("two-fabrics", "eth0", None, IB),
        ("no-subnet-manager", "em1", None, "TCP"),
    ],
)
def test_real_node_layouts(name, interface, ports, transport):
    chosen = choice(name)
    variables = chosen.variables
    assert variables["NCCL_SOCKET_IFNAME"] == f"={interface}"
    assert variables["HOROVOD_GLOO_IFACE"] == variables["OMPI_MCA_btl_tcp_if_include"] == interface
    assert (variables.get("NCCL_IB_HCA"), chosen.transport, chosen.warnings) == (ports, transport, [])
    assert (variables["OMPI_MCA_pml"], variables["OMPI_MCA_btl"]) == ("ob1", "^openib")
    assert bool(chosen.why_tcp) == (name == "no-subnet-manager")


def test_one_node_keeps_to_loopback():
    assert choose(node("connectx-3"), site(), None, True, True).interface.name == "lo"


def test_mpirun_s_daemons_get_a_subnet():
    assert launcher_options(choice(), site(), 4) == ["--mca", "oob_tcp_if_include", "10.2.0.0/16"]
    assert launcher_options(choice(), site(), 5) == ["--prtemca", "prte_if_include", "10.2.0.0/16"]
    assert launcher_options(choice(), site(OMPI_MCA_oob_tcp_if_exclude="docker0"), 4) == []


def test_what_the_user_or_the_site_set_wins():
    files = {
        "etc/nccl.conf": "NCCL_IB_HCA=mlx4\nNCCL_SOCKET_IFNAME=^docker,lo,ib\n",
        "etc/openmpi/openmpi-mca-params.conf": "# tuned\npml = ucx\nbtl_tcp_if_exclude = lo,docker0\n",
    }
    chosen = choice(files=files, OMPI_MCA_btl="self,tcp")
    untouched = {"NCCL_IB_HCA", "NCCL_SOCKET_IFNAME", "OMPI_MCA_pml", "OMPI_MCA_btl", "OMPI_MCA_btl_tcp_if_include"}
    assert not untouched & set(chosen.variables)
    assert (chosen.variables["HOROVOD_GLOO_IFACE"], chosen.transport, chosen.warnings) == ("eno1", IB, [])


def test_a_network_plugin_chooses_its_own_devices():
    chosen = choice(files={"usr/lib64/libnccl-net.so": ""})
    assert "NCCL_IB_HCA" not in chosen.variables and chosen.transport.startswith("plugin")


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"NCCL_IB_HCA": "mlx5_0"}, "matches none of mlx4_0:1"),
        ({"NCCL_IB_HCA": "=mlx4_0:2"}, "matches none"),
        ({"NCCL_IB_DISABLE": "1"}, "turns RDMA off"),
        ({"has_verbs": False}, "libibverbs"),
    ],
)
def test_a_fall_back_to_tcp_is_explained(settings, why):
    assert choice(**settings).transport == "TCP" and why in choice(**settings).why_tcp


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"OMPI_MCA_btl": "^openlib"}, "Did you mean openib?"),
        ({"NCCL_SOCKET_IFNAMES": "ib0"}, "Did you mean NCCL_SOCKET_IFNAME?"),
        ({"NCCL_IB_DISABLED": "1"}, "Did you mean NCCL_IB_DISABLE?"),
        ({"wanted": "docker0"}, "does not usually lead to another node"),
        ({"name": "dgx", "NCCL_IB_HCA": "mlx5"}, "mixes InfiniBand and Ethernet"),
    ],
)
def test_a_doubtful_setting_is_questioned(settings, warning):
    (found,) = choice(**settings).warnings
    assert warning in found


def test_real_settings_are_not_taken_for_slips():
    names = ["NCCL_IB_TC", "NCCL_NET", "NCCL_VERSION", "NCCL_NVLS_ENABLE", "OMPI_MCA_ess", "OMPI_MCA_rml", "NCCL_HOME"]
    assert site(**dict.fromkeys(names, "IB")).misspellings() == []


@pytest.mark.parametrize(
    "settings", [{"wanted": "ib1"}, {"NCCL_SOCKET_IFNAME": "eth0"}, {"OMPI_MCA_btl_tcp_if_include": "^lo"}]
)
def test_an_impossible_interface_is_an_error_that_lists_the_real_ones(settings):
    with pytest.raises(UserError, match=r"matches no interface.*ib0 \(10.2.0.5\)"):
        choice(**settings)
