"""Reserving devices on Ray, in bundles that each lie on one node."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from mindrl.cluster.ray_runtime import check_addresses, device_options
from mindrl.config.placement import Pool
from mindrl.config.schema import Cluster
from mindrl.errors import InputError, RunError

_PATIENCE_SECONDS = 600
# For Ray to find that a node is lost, and to move its bundles to a spare one.
_MOVING_SECONDS = 60


@dataclass
class Slot:
    """Where one rank runs."""

    strategy: Any
    node: str
    host: str
    # The devices of its bundle, which it can all see, and which of them it uses.
    device_ids: list[str]
    index: int


def bundle_sizes(pool: Pool, settings: Cluster, resource: str | None, nodes: list[dict[str, float]]) -> list[int]:
    """The number of devices in each of a pool's bundles. `nodes` holds each node's Ray resources.

    A bundle is made of whole TP groups, so that each of those lies on one node.
    """
    tp = math.lcm(*(config.parallel.tp for config in pool.roles.values()))
    if settings.devices_per_node != "auto":
        size = settings.devices_per_node
    elif resource:
        size = min(int(node[resource]) for node in nodes if node.get(resource)) // tp * tp
    else:
        size = tp
    largest = max(node.get(resource or "CPU", 0) for node in nodes)
    if not 0 < min(size, pool.devices) <= largest:
        raise InputError(
            f"{max(size, tp)} ranks must share a node, but the nodes have up to {largest:g} {resource or 'CPU'}s"
        )
    return [min(size, pool.devices - start) for start in range(0, pool.devices, size)]


def _describe(resource: str | None) -> tuple[str, str, list[str]]:
    """As a Ray task: its node's id and address, and the ids of the devices that it was given."""
    context = ray.get_runtime_context()
    return context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids().get(resource or "", [])


def _start_describing(strategy: Any, resource: str | None, size: int) -> Any:
    """Workers ask for no resources, since roles with different layouts share devices.

    A task that asks for the whole bundle learns which devices it is.
    """
    options = {"num_cpus": 0, "scheduling_strategy": strategy, **device_options(resource, size)}
    return ray.remote(_describe).options(**options).remote(resource)


def ascending(device_ids: list[str]) -> list[str]:
    """Sort device ids by number, with any UUIDs last.

    Ray gives them in a set's order, and CANN finds no device unless they ascend.
    """
    return sorted(device_ids, key=lambda name: (int(name) if name.strip().isdecimal() else math.inf, name))


def reserve(pool: Pool, settings: Cluster, resource: str | None) -> tuple[Any, list[Slot]]:
    """Reserve a pool's devices, and return Ray's placement group with a slot for each rank.

    `resource` is Ray's name for the kind of device, or None on CPU.
    """
    alive = [node for node in ray.nodes() if node["Alive"]]
    check_addresses([node["NodeManagerAddress"] for node in alive])
    nodes = [node["Resources"] for node in alive]
    sizes = bundle_sizes(pool, settings, resource, nodes)
    kind = resource or "CPU"
    spread = bool(settings.address) and settings.devices_per_node != "auto"
    if pool.devices > sum(node.get(kind, 0) for node in nodes) or (spread and len(sizes) > len(nodes)):
        raise InputError(
            f"the cluster's {len(nodes)} node(s) cannot hold {sizes} {kind}s; see cluster.devices_per_node"
        )
    group = ray.util.placement_group([{kind: size} for size in sizes], "STRICT_SPREAD" if spread else "PACK")
    if not group.wait(_PATIENCE_SECONDS):
        ray.util.remove_placement_group(group)
        raise RunError(f"Ray found no room for {sizes} {kind}s in {_PATIENCE_SECONDS} s; is another job using them?")

    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(len(sizes))]
    found = ray.get([_start_describing(one, resource, size) for one, size in zip(strategies, sizes, strict=True)])
    slots = [
        Slot(strategy, node, host, ascending(device_ids), index)
        for strategy, size, (node, host, device_ids) in zip(strategies, sizes, found, strict=True)
        for index in range(size)
    ]
    # By address, so that ranks land on the same nodes in every run.
    return group, sorted(slots, key=lambda slot: (slot.host, slot.node))


def find_again(slots: Sequence[Slot], resource: str | None) -> list[Slot] | None:
    """The slots as they are now: Ray moves the bundles of a lost node to a spare one. None if it has no such node."""
    sizes = {slot.strategy: len(slot.device_ids) for slot in slots}
    asked = {strategy: _start_describing(strategy, resource, size) for strategy, size in sizes.items()}
    try:
        found = ray.get([asked[slot.strategy] for slot in slots], timeout=_MOVING_SECONDS)
    except ray.exceptions.RayError:
        return None
    return [
        replace(slot, node=node, host=host, device_ids=ascending(device_ids))
        for slot, (node, host, device_ids) in zip(slots, found, strict=True)
    ]
