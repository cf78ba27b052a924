"""Chooses the interface and the MPI settings for one node. What is already set wins.

The RDMA ports are left to NCCL, which knows which lie nearest to each GPU. Any list could only take some away.
"""

from dataclasses import dataclass, replace
from ipaddress import IPv4Network

from hvdtrain.errors import UserError, did_you_mean
from hvdtrain.runtime.network.nccl_log import TCP
from hvdtrain.runtime.network.node import Interface, Node
from hvdtrain.runtime.network.site import Site

MPI_INCLUDE = "OMPI_MCA_btl_tcp_if_include"
MPI_EXCLUDE = "OMPI_MCA_btl_tcp_if_exclude"
MPI_TRANSPORTS = "OMPI_MCA_btl"
MPI_NETWORK_TRANSPORTS = ("tcp", "ofi", "uct", "usnic")
DAEMON_INTERFACE_LISTS = ("oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude")
MPI_DEFAULTS = {
    # NCCL carries the gradients, so MPI needs only TCP; UCX and openib both quarrel with Horovod's threads.
    "OMPI_MCA_pml": "ob1",
    MPI_TRANSPORTS: "^openib",
    # An idle MPI otherwise spins against the compute threads.
    "OMPI_MCA_mpi_yield_when_idle": "1",
    # Where a site does use UCX: one set of memory hooks, not two that miss each other's unmaps.
    "OMPI_MCA_opal_common_ucx_opal_mem_hooks": "1",
}


@dataclass(frozen=True)
class Choice:
    interface: Interface
    variables: dict[str, str]  # to add to the environment
    transport: str  # expected of NCCL between nodes: InfiniBand, RoCE, EFA, Slingshot, TCP, or a plugin
    why_tcp: str  # given only where the node has RDMA hardware that NCCL will not use
    warnings: list[str]
    site: Site  # as it was before `variables` were added

    @property
    def uses_rdma(self) -> bool:
        return self.transport != TCP


def choose(node: Node, site: Site, wanted: str | None, on_one_node: bool, has_verbs: bool) -> Choice:
    settings = site.settings
    warnings = site.misspellings()
    plugin = site.plugin
    if MPI_INCLUDE in settings and MPI_EXCLUDE in settings and site.origins[MPI_INCLUDE] == site.origins[MPI_EXCLUDE]:
        raise UserError(f"Open MPI refuses {site.cite(MPI_INCLUDE)} beside {site.cite(MPI_EXCLUDE)}. Remove one.")
    interface = _interface(node, site, wanted, on_one_node, warnings)
    variables = {"NCCL_SOCKET_IFNAME": f"={interface.name}", "HOROVOD_GLOO_IFACE": interface.name, **MPI_DEFAULTS}
    if node.plugin_fabric and site.unloaded_plugin and not site.plugin and "NCCL_NET_PLUGIN" not in settings:
        variables["NCCL_NET_PLUGIN"] = site.unloaded_plugin
        plugin = site.unloaded_plugin
    if MPI_EXCLUDE not in settings:
        variables[MPI_INCLUDE] = interface.name
    if any(name.startswith(("UCX_", "OMPI_MCA_pml_ucx", "OMPI_MCA_mtl_")) for name in settings) or plugin:
        del variables["OMPI_MCA_pml"]  # the site has tuned another path, so leave the choice to Open MPI
    transport, why_tcp = _transport(node, replace(site, plugin=plugin), has_verbs, warnings)
    variables = {name: value for name, value in variables.items() if name not in settings}
    if on_one_node:
        variables |= _without_mpi_network(settings.get(MPI_TRANSPORTS, MPI_DEFAULTS[MPI_TRANSPORTS]))
    return Choice(
        interface=interface,
        variables=variables,
        transport=transport,
        why_tcp=why_tcp,
        warnings=warnings,
        site=site,
    )


def launcher_options(choice: Choice, site: Site, mpi_major: int) -> list[str]:
    """mpirun's own daemons start before any rank, so they get a subnet, which holds whatever a node calls it."""
    if any(name.endswith(DAEMON_INTERFACE_LISTS) for name in site.settings):
        return []
    if mpi_major >= 5 and choice.interface.loopback:  # it drops loopback before it applies the list, and finds none
        return []
    assert choice.interface.address is not None
    where = str(choice.interface.address.network)
    if choice.interface.point_to_point or choice.interface.loopback:
        where = choice.interface.name
    if mpi_major >= 5:
        return ["--prtemca", "prte_if_include", where]
    return ["--mca", "oob_tcp_if_include", where]


def _without_mpi_network(transports: str) -> dict[str, str]:
    """Open MPI's network transports listen beyond loopback, whichever interface it is told to use. One node needs none.

    A list of the transports to use is left alone, and so is one that excludes shared memory.
    """
    excluded = [name.strip() for name in transports.removeprefix("^").split(",")]
    if not transports.startswith("^") or {"vader", "sm"}.intersection(excluded):
        return {}
    return {MPI_TRANSPORTS: "^" + ",".join(dict.fromkeys([*excluded, *MPI_NETWORK_TRANSPORTS]))}


def _interface(node: Node, site: Site, wanted: str | None, on_one_node: bool, warnings: list[str]) -> Interface:
    usable = [interface for interface in node.interfaces if interface.usable]
    listing = ", ".join(map(str, usable)) or "none"
    named = []  # what each setting allows, the strongest first
    if wanted:
        named.append((f"--interface {wanted}", wanted, [each for each in usable if _mpi_matches(wanted, each)]))
    for name in ("NCCL_SOCKET_IFNAME", MPI_INCLUDE, "HOROVOD_GLOO_IFACE"):
        if pattern := site.settings.get(name):
            if name == "NCCL_SOCKET_IFNAME":
                matching = [each for each in usable if _nccl_matches(pattern, each.name)]
            else:
                matching = [each for each in usable if _mpi_matches(pattern, each)]
            named.append((site.cite(name), pattern, matching))
    for citation, pattern, matching in named:
        if not matching:
            problem = f"{citation} matches no interface that is up and has an IPv4 address. Those are: {listing}."
            problem += did_you_mean(pattern, [each.name for each in usable])
            # A site's file may be meant for other nodes, or for a library that this job does not use.
            if citation.startswith("--") or citation.endswith("environment)"):
                raise UserError(problem)
            warnings.append(problem)
    excluded = site.settings.get(MPI_EXCLUDE, "")
    candidates = next((matching for _, _, matching in named if matching), None)
    if on_one_node:
        local = [each for each in candidates or usable if each.loopback]
        return local[0] if local else max(candidates or usable, key=_preference)
    candidates = candidates or [each for each in usable if not _mpi_matches(excluded, each)] or usable
    best = max(candidates, key=_preference)
    if not best.reaches_other_nodes:
        better = [str(each) for each in usable if each.reaches_other_nodes]
        fix = f"Try --interface with one of: {', '.join(better)}." if better else f"This node has only: {listing}."
        warnings.append(f"The job spans nodes, but {best} does not usually lead to another node. {fix}")
    return best


def _preference(interface: Interface) -> tuple[int, ...]:
    return (
        interface.reaches_other_nodes,
        interface.loopback,
        interface.default_route or not interface.point_to_point,  # a rail may carry nothing but RDMA
        interface.infiniband,
        interface.megabits,
        interface.default_route,
    )


def _transport(node: Node, site: Site, has_verbs: bool, warnings: list[str]) -> tuple[str, str]:
    settings = site.settings
    network = settings.get("NCCL_NET", "").upper()
    active = [port for port in node.ports if port.active]
    has_verbs_fabric = active or any(port.link_layer == "InfiniBand" for port in node.ports)
    if network == "SOCKET" and (has_verbs_fabric or node.plugin_fabric):
        return TCP, f"{site.cite('NCCL_NET')} turns RDMA off. Unset it"
    if site.plugin and network not in ("IB", "SOCKET"):
        return node.plugin_fabric or f"plugin {site.plugin}", ""
    if node.plugin_fabric and not active:
        fix = "Load the site's aws-ofi-nccl module, or name its library in NCCL_NET_PLUGIN, in the image too"
        if site.plugin or "NCCL_NET_PLUGIN" in settings:
            fix = f"Unset {site.cite('NCCL_NET' if site.plugin else 'NCCL_NET_PLUGIN')}"
        return TCP, f"NCCL reaches this node's {node.plugin_fabric} only through a plugin. {fix}"
    if not has_verbs_fabric:
        if network == "IB":
            warnings.append(f"{site.cite('NCCL_NET')} forbids TCP, but this node has no ACTIVE RDMA port. Unset it.")
        return TCP, ""
    ports = active
    if pattern := settings.get("NCCL_IB_HCA"):
        ports = [port for port in active if _nccl_matches(pattern, port.device, port.number)]
        if len({port.link_layer for port in ports}) > 1:
            warnings.append(
                f"{site.cite('NCCL_IB_HCA')} mixes InfiniBand and Ethernet ports. Name one kind, or unset it."
            )
    if settings.get("NCCL_IB_DISABLE", "0") != "0":
        return TCP, f"{site.cite('NCCL_IB_DISABLE')} turns RDMA off. Unset it"
    if not active:
        return TCP, f"no port of {', '.join(map(str, node.ports))} is ACTIVE. Ask about the cable and subnet manager"
    if not ports:
        return TCP, f"{site.cite('NCCL_IB_HCA')} matches none of {', '.join(map(str, active))}. Unset it"
    if not has_verbs:
        return TCP, "libibverbs.so.1 does not load. Install libibverbs1 and ibverbs-providers, in the image too"
    infiniband = sum(port.link_layer == "InfiniBand" for port in ports)
    transport = "InfiniBand" if 2 * infiniband >= len(ports) else "RoCE"
    return transport, ""


def _nccl_matches(pattern: str, name: str, port: int | None = None) -> bool:
    """NCCL's lists hold prefixes; a leading ^ negates the whole list, and a leading = makes it exact."""
    negated = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    exact = pattern.startswith("=")
    pattern = pattern.removeprefix("=")
    for entry in filter(None, pattern.split(",")):
        wanted_name, wanted_port, *_ = [*entry.split(":"), ""]
        name_matches = name == wanted_name if exact else name.startswith(wanted_name)
        if name_matches and wanted_port in ("", str(port)):
            return not negated
    return negated


def _mpi_matches(pattern: str, interface: Interface) -> bool:
    """Open MPI's lists hold exact names and subnets."""
    for entry in pattern.split(","):
        try:
            if interface.address and interface.address.ip in IPv4Network(entry.strip(), strict=False):
                return True
        except ValueError:
            if entry.strip() == interface.name:
                return True
    return False
