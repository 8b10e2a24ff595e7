"""Worker groups on Ray."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
import ray

from mindrl.cluster import node_files
from mindrl.cluster.interface import Cluster, by_layout
from mindrl.cluster.logs import LoggedRank, WorkerLogs
from mindrl.cluster.ray_logs import RemoteReader
from mindrl.cluster.ray_placement import Slot, reserve
from mindrl.cluster.ray_runtime import is_loopback, private_ray
from mindrl.cluster.ray_workers import RayGroup, RayWorker
from mindrl.config import schema
from mindrl.config.placement import Pool
from mindrl.errors import WorkerError
from mindrl.host import ending_with_us, usable_cores
from mindrl.protocol.calls import WorkerGroup, on_workers, wait_for_all
from mindrl.protocol.worker import Rendezvous, WorkerInterface
from mindrl.reporting.spool import SpoolReader
from mindrl.roles import Role
from patches import Device


class RayCluster(Cluster):
    """Runs each rank as a Ray actor, on the cluster at `cluster.address` or on a private one on this machine."""

    def __init__(self, settings: schema.Cluster, device: Device, logs: WorkerLogs) -> None:
        self.settings, self.device, self.logs = settings, device, logs
        self.shares_storage = not (settings.address and settings.no_shared_storage)
        self.groups: list[RayGroup] = []
        self.rendezvous_of_groups: dict[int, Rendezvous] = {}
        self.cleanup = ExitStack()
        self.cleanup.callback(logs.close)

    def keep_logs(self, folder: Path, claim: Callable[[Path], object] | None = None) -> None:
        self.logs.folder, self.logs.claim = folder, claim

    def _environment(self, slot: Slot, devices: int) -> dict[str, str]:
        """The environment variables of the worker in `slot`. `devices` counts those of all pools."""
        environment = {}
        if not self.settings.address:
            environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(usable_cores() // devices, 1)))
        if self.device.visible_devices_variable:
            environment[self.device.visible_devices_variable] = ",".join(slot.device_ids)
        return {**environment, **self.settings.env}

    def start(self, pools: Sequence[Pool]) -> dict[Role, WorkerGroup]:
        try:
            return self._start(pools)
        except (ray.exceptions.RayError, psutil.NoSuchProcess) as error:
            raise WorkerError(f"a worker could not start: {str(error).strip().splitlines()[-1]}") from error

    def _start(self, pools: Sequence[Pool]) -> dict[Role, WorkerGroup]:
        devices = sum(pool.devices for pool in pools)
        if not self.settings.address:
            self.cleanup.enter_context(private_ray(devices, self.device.ray_resource))
        # Entered first, so that the logs are read once more after the workers have ended.
        followers = self.cleanup.enter_context(ExitStack())
        joining = []
        for pool in pools:
            placement, slots = reserve(pool, self.settings, self.device.ray_resource)
            self.cleanup.callback(ray.util.remove_placement_group, placement)
            for parallel, roles in by_layout(pool):
                actors = [
                    RayWorker.options(scheduling_strategy=slot.strategy).remote(self._environment(slot, devices))  # type: ignore[attr-defined]
                    for slot in slots
                ]
                nodes = [slot.node for slot in slots]
                group = RayGroup(roles, actors, nodes, self.groups, self.settings.hang_timeout, self.logs)
                self.groups.append(group)
                joining.append((group, slots, parallel))
                for actor in actors:
                    self.cleanup.callback(ray.kill, actor)

        process_ids = self._follow_logs(followers)
        if not self.settings.address:
            self.cleanup.enter_context(ending_with_us(map(psutil.Process, process_ids)))  # a stuck one ignores Ray
        calls = []
        for group, slots, parallel in joining:
            rendezvous = self._rendezvous(group, slots)
            self.rendezvous_of_groups[id(group)] = rendezvous
            arguments = [
                (rank, len(slots), rendezvous, self.device, slot.index, parallel) for rank, slot in enumerate(slots)
            ]
            calls.append(on_workers(group).call_each(WorkerInterface.join, arguments))
        wait_for_all(calls)
        return {role: group for group in self.groups for role in group.roles}

    def _follow_logs(self, followers: ExitStack) -> list[int]:
        """Copy the workers' output to their logs until `followers` closes. Returns the workers' process ids."""
        by_node: dict[str, dict[Path, LoggedRank]] = defaultdict(dict)
        for group in self.groups:
            started = ray.get([actor.start_log.remote() for actor in group.actors])
            for rank, (spool, host, process_id) in enumerate(started):
                source = LoggedRank(group.roles, rank, host, process_id)
                by_node[group.nodes[rank]][spool] = source
                self.logs.begin(source)
        for node, ranks in by_node.items():
            recipe, spools = self.logs.recipe, list(ranks)
            reader = RemoteReader(node, recipe, spools) if self.settings.address else SpoolReader(recipe, spools)
            followers.enter_context(self.logs.following(reader, ranks))
        return [source.process_id for ranks in by_node.values() for source in ranks.values()]

    def _rendezvous(self, group: RayGroup, slots: Sequence[Slot]) -> Rendezvous:
        if all(is_loopback(slot.host) for slot in slots):
            return self._new_file()
        hosts = [(rank, slot.host) for rank, slot in enumerate(slots)]
        return on_workers(group).call_each(WorkerInterface.open_store, hosts).result()[0]

    def _new_file(self) -> str:
        return os.path.join(self.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="mindrl-")), "store")

    def rendezvous(self, workers: WorkerGroup) -> Rendezvous:
        own = self.rendezvous_of_groups[id(workers)]
        # A TCP store can serve further groups, and a file only one.
        return own if isinstance(own, tuple) else self._new_file()

    def close(self) -> None:
        method = WorkerInterface.close_sampler.__name__
        closing = [actor.call.remote(None, method) for group in self.groups for actor in group.actors]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=3)  # a rank may be dead or stuck
        self.cleanup.close()

    def on_every_node(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        if self.shares_storage:
            return super().on_every_node(function, *arguments)
        return node_files.on_every_node(function, *arguments)

    def provide(self, folder: Path, workers: WorkerGroup, patterns: Sequence[Sequence[str]]) -> None:
        if not self.shares_storage:
            assert isinstance(workers, RayGroup)
            wanted: dict[str, list[str]] = defaultdict(list)
            for node, own in zip(workers.nodes, patterns, strict=True):
                wanted[node] += own
            node_files.copy_missing(folder, wanted)

    def gather(self, folder: Path, patterns: Sequence[str]) -> None:
        if not self.shares_storage:
            node_files.copy_missing(folder, {node_files.DRIVER: patterns})
