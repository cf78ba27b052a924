"""Choosing interfaces and ports, on sysfs trees laid out as real nodes have them."""

import subprocess
from ipaddress import IPv4Interface
from pathlib import Path

import pytest

from hvdtrain import UserError
from hvdtrain.runtime.network.choice import choose, launcher_options
from hvdtrain.runtime.network.node import read_node
from hvdtrain.runtime.network.site import read_site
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
    "fast-storage": (
        {"eno1": ("10.1.0.5/24", "up", 1000)},
        {f"mlx5_{n}:1": ("4: ACTIVE", IB, 200, "") for n in range(8)} | {"mlx5_8:1": ("4: ACTIVE", IB, 400, "")},
    ),
    "fast-ethernet": (
        {"eth0": ("10.1.0.5/24", "up", 400000)},
        {f"mlx5_{n}:1": ("4: ACTIVE", IB, 200, "") for n in range(8)}
        | {"mlx5_8:1": ("4: ACTIVE", ETHERNET, 400, "eth0")},
    ),
    "roce-rails": (
        {"bond0": ("10.1.0.5/22", "up", 50000)} | {f"rail{n}": (f"10.8.{n}.11/31", "up", 400000) for n in range(8)},
        {f"mlx5_{n}:1": ("4: ACTIVE", ETHERNET, 400, f"rail{n}") for n in range(8)},
    ),
    "efa": (
        {"ens32": ("10.1.0.5/20", "up", -1)},
        {f"rdmap{n}s0:1": ("4: ACTIVE", "Unknown", 100, "") for n in (16, 32)},
    ),
    "slingshot": ({"nmn0": ("10.1.0.5/22", "up", 1000), "hsn0": ("10.150.0.5/16", "up", 200000)}, {}),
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
        files[f"sys/class/infiniband/{device}/device/uevent"] = f"DRIVER={'efa' if name == 'efa' else 'mlx5_core'}\n"
    files |= {"sys/class/cxi/cxi0/dev": "511:0\n"} if name == "slingshot" else {}
    addresses = {each: IPv4Interface(facts[0]) for each, facts in interfaces.items() if facts[0]}
    return read_node(write_files(Path(name), files), addresses)


def site(files=None, **variables):
    return read_site({"HOME": "site/home", **variables}, write_files(Path("site"), files or {}))


def choice(name="connectx-3", wanted=None, has_verbs=True, **settings):
    return choose(node(name), site(**settings), wanted, False, has_verbs)


@pytest.mark.parametrize(
    ("name", "interface", "transport"),
    [
        ("connectx-3", "ib0", IB),
        ("dgx", "enp97s0f0", IB),
        ("roce", "bond0", "RoCE"),
        ("ethernet", "ens5", "TCP"),
        ("two-fabrics", "eth0", IB),
        ("fast-storage", "eno1", IB),
        ("fast-ethernet", "eth0", IB),
        ("roce-rails", "bond0", "RoCE"),
        ("no-subnet-manager", "em1", "TCP"),
    ],
)
def test_real_node_layouts(name, interface, transport):
    chosen = choice(name)
    variables = chosen.variables
    assert variables["NCCL_SOCKET_IFNAME"] == f"={interface}"
    assert variables["HOROVOD_GLOO_IFACE"] == variables["OMPI_MCA_btl_tcp_if_include"] == interface
    assert (variables.get("NCCL_IB_HCA"), chosen.transport, chosen.warnings) == (None, transport, [])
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


def test_mpirun_s_daemons_are_not_given_a_subnet_that_holds_one_node():
    assert launcher_options(choice("roce-rails"), site(), 4)[-1] == "10.1.0.0/22"
    assert launcher_options(choice("roce-rails", wanted="rail0"), site(), 4)[-1] == "rail0"


@pytest.mark.parametrize(("name", "fabric"), [("efa", "EFA"), ("slingshot", "Slingshot")])
def test_a_fabric_that_needs_a_plugin(name, fabric):
    bare = choice(name)
    assert bare.transport == "TCP" and fabric in bare.why_tcp and "aws-ofi-nccl" in bare.why_tcp
    chosen = choice(name, files={"usr/lib64/libnccl-net.so": ""})
    assert (chosen.transport, chosen.why_tcp) == (fabric, "") and "NCCL_NET_PLUGIN" not in chosen.variables
    for setting in ({"NCCL_NET_PLUGIN": "none"}, {"NCCL_NET": "Socket"}):
        refused = choice(name, **setting)
        assert refused.transport == "TCP" and "=".join(*setting.items()) in refused.why_tcp


@pytest.mark.parametrize(
    "library",
    ["usr/lib64/libnccl-net-ofi.so", "usr/lib/libnccl-net.so.0", "opt/amazon/ofi-nccl/lib/x86_64/libnccl-net.so"],
)
def test_a_plugin_that_nccl_would_not_find_is_named_only_where_it_is_needed(library):
    chosen = choice("efa", files={library: "", "usr/lib64/libnccl-net-spcx.so": ""})
    assert (chosen.variables["NCCL_NET_PLUGIN"], chosen.transport) == (f"site/{library}", "EFA")
    assert "NCCL_NET_PLUGIN" not in choice().variables and choice().transport == IB


def test_a_plugin_known_only_to_the_loader_s_cache():
    write_files(Path("site"), {"etc/ld.so.conf": "/opt/site/lib\n", "opt/site/lib/empty.c": ""})
    subprocess.run(["cc", "-shared", "-o", "libnccl-net.so", "empty.c"], cwd="site/opt/site/lib", check=True)
    assert choice("slingshot").transport == "TCP"
    subprocess.run(["/sbin/ldconfig", "-r", Path("site").absolute()], check=True)
    assert choice("slingshot").transport == "Slingshot"
    assert choice().transport == "plugin site/opt/site/lib/libnccl-net.so"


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
