"""What the user or the site has already set for NCCL and Open MPI, in variables and in files."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import did_you_mean

COMPONENTS = {
    "btl": "self vader sm tcp openib uct ofi smcuda usnic ugni portals4",
    "pml": "ob1 ucx cm v monitoring yalla crcpw",
}
LIBFABRIC_PLUGIN = re.compile(r"libnccl-net(-ofi|-aws-ofi)?\.so[.\d]*")
AMAZON_PLUGINS = ("opt/amazon/ofi-nccl/lib*/**/libnccl-net*", "opt/aws-ofi-nccl/lib*/libnccl-net*")
# Spellings are checked against the settings that people set by hand; anything far from these passes.
COMMON = (
    "NCCL_SOCKET_IFNAME NCCL_SOCKET_FAMILY NCCL_SOCKET_NTHREADS NCCL_IB_HCA NCCL_IB_DISABLE NCCL_IB_GID_INDEX "
    "NCCL_IB_TIMEOUT NCCL_DEBUG NCCL_DEBUG_FILE NCCL_DEBUG_SUBSYS NCCL_NET_GDR_LEVEL NCCL_NET_PLUGIN NCCL_NET_GDR_READ "
    "NCCL_P2P_DISABLE NCCL_P2P_LEVEL NCCL_SHM_DISABLE NCCL_PXN_DISABLE NCCL_CROSS_NIC NCCL_ALGO NCCL_PROTO "
    "NCCL_NET_DISABLE_INTRA NCCL_IB_TC NCCL_IB_SL NCCL_P2P_PXN_LEVEL NCCL_P2P_DIRECT_DISABLE NCCL_NET_GDR_C2C "
    "OMPI_MCA_btl OMPI_MCA_pml OMPI_MCA_mtl OMPI_MCA_plm OMPI_MCA_osc OMPI_MCA_btl_tcp_if_include "
    "OMPI_MCA_btl_tcp_if_exclude OMPI_MCA_oob_tcp_if_include OMPI_MCA_oob_tcp_if_exclude OMPI_MCA_mpi_yield_when_idle "
    "OMPI_MCA_btl_openib_if_include OMPI_MCA_btl_openib_if_exclude OMPI_MCA_pmix OMPI_MCA_oob"
)


@dataclass(frozen=True)
class Site:
    settings: dict[str, str]  # by the name of the environment variable
    origins: dict[str, str]
    plugin: str | None = None  # one that NCCL will load
    unloaded_plugin: str | None = None  # libfabric's, under a name or in a folder that NCCL must be told

    def cite(self, name: str) -> str:
        return f"{name}={self.settings[name]} (from {self.origins.get(name, 'the environment')})"

    def misspellings(self) -> list[str]:
        problems = []
        common = COMMON.split()
        for name in self.settings:
            near = [known for known in common if _one_slip_apart(name, known)]
            if near and name not in common:
                problems.append(f"{self.cite(name)} has no effect. Did you mean {near[0]}?")
        for framework, known in COMPONENTS.items():
            name = f"OMPI_MCA_{framework}"
            for component in filter(None, self.settings.get(name, "").removeprefix("^").split(",")):
                if component.strip() not in known.split():
                    hint = did_you_mean(component, known.split())
                    problems.append(f"{self.cite(name)}: Open MPI has no {framework} named {component}.{hint}")
        return problems


def read_site(env: Mapping[str, str] = os.environ, root: Path = Path("/")) -> Site:
    home = Path(env.get("HOME", "/nonexistent"))
    prefixes = [Path(env["OPAL_PREFIX"])] if "OPAL_PREFIX" in env else []
    if mpirun := shutil.which("mpirun", path=env.get("PATH", "")):
        prefixes.append(Path(mpirun).resolve().parent.parent)
    # Debian keeps the files of the Open MPI under /usr in /etc/openmpi.
    etc = []
    if prefixes:
        etc.append(root / "etc/openmpi" if prefixes[0] == Path("/usr") else prefixes[0] / "etc")
    named = env.get("OMPI_MCA_mca_base_param_files", "").replace(":", ",").split(",")
    files = [  # later ones win
        ("", root / "etc/nccl.conf"),
        ("", Path(env.get("NCCL_CONF_FILE") or home / ".nccl.conf")),
        *(("OMPI_MCA_", folder / "openmpi-mca-params.conf") for folder in etc or [root / "etc/openmpi"]),
        *(("PRTE_MCA_", folder / "prte-mca-params.conf") for folder in etc),
        ("OMPI_MCA_", home / ".openmpi/mca-params.conf"),
        ("PRTE_MCA_", home / ".prte/mca-params.conf"),
        *(("OMPI_MCA_", Path(name)) for name in named if name),
    ]
    settings = {}
    origins = {}
    for prefix, path in files:
        with suppress(OSError):
            text = path.read_text(errors="replace")
            for name, value in re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text):
                settings[prefix + name] = value.strip("\"'")
                origins[prefix + name] = str(path)
    for name, value in env.items():
        if value and name.upper().startswith(("NCC", "NCL", "OMPI_MCA_", "PRTE_MCA_", "UCX_", "HOROVOD_GLOO_IFACE")):
            settings[name] = value
            origins[name] = "the environment"
    installed = _installed_plugins(env, root)
    candidates = [*installed, *sorted(path for pattern in AMAZON_PLUGINS for path in root.glob(pattern))]
    unloaded = next((str(path) for path in candidates if LIBFABRIC_PLUGIN.fullmatch(path.name)), None)
    return Site(settings, origins, plugin=_plugin(settings, installed), unloaded_plugin=unloaded)


def _plugin(settings: Mapping[str, str], installed: list[Path]) -> str | None:
    """A vendor's NCCL network plugin (EFA, Slingshot, HPC-X) chooses devices by its own rules."""
    if chosen := settings.get("NCCL_NET_PLUGIN"):
        return None if chosen.lower() == "none" else chosen
    if settings.get("NCCL_NET", "IB").upper() not in ("IB", "SOCKET"):
        return settings["NCCL_NET"]
    return next((str(path) for path in installed if path.name == "libnccl-net.so"), None)


def _installed_plugins(env: Mapping[str, str], root: Path) -> list[Path]:
    """Wherever the dynamic loader looks, in its order."""
    found = []
    for folder in filter(None, env.get("LD_LIBRARY_PATH", "").split(":")):
        with suppress(OSError):
            found += sorted(Path(folder).glob("libnccl-net*"))
    with suppress(OSError):  # the cache holds whole paths, each ended by a zero
        cached = (root / "etc/ld.so.cache").read_bytes().split(b"\0")
        found += [root / os.fsdecode(path[1:]) for path in cached if path[:1] == b"/" and b"/libnccl-net" in path]
    for folder in ("usr/lib64", "usr/lib", "usr/lib/*-linux-gnu"):
        found += sorted(root.glob(f"{folder}/libnccl-net*"))
    return list(filter(os.path.exists, found))


def _one_slip_apart(typed: str, known: str) -> bool:
    """Equal but for case, underscores, or one letter added, dropped, changed or swapped."""

    def shortened(word: str) -> set[str]:
        word = word.upper().replace("_", "")
        return {word, *(word[:index] + word[index + 1 :] for index in range(len(word)))}

    # Short names are too close to each other: NCCL_IB_SL, NCCL_IB_TC and OMPI_MCA_ess are all real.
    if len(known.removeprefix("OMPI_MCA_").removeprefix("NCCL_")) < 5 or known in ("NCCL_IB_SL", "NCCL_IB_TC"):
        return typed.upper() == known.upper()
    return bool(shortened(typed) & shortened(known))
