"""The driver's side of weight sync. It plans and starts a sync; the weights go straight from rank to rank."""

import uuid

from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Sync
from mindrl.planning.sync_routes import route_sync
from mindrl.protocol.calls import Remote, on_workers, wait_for_all
from mindrl.protocol.weight_sync import Payload, RankPlan, StreamSpec, WeightReceiver, WeightSender, bytes_per_element
from mindrl.protocol.worker import WorkerInterface
from mindrl.roles import Role
from mindrl.rollout.sync_plan import plan_sync


class WeightSync:
    def __init__(self, config: Sync, actor: RoleHandle, sampler: RoleHandle, cluster: Cluster) -> None:
        """Plan the transfers, and connect the ranks that take part.

        The ranks first leave the group of any earlier one, so making another reconnects a sampler that has restarted.
        """
        self.config, self.actor, self.sampler = config, actor, sampler
        self.is_colocated = sampler.workers is actor.workers
        self.groups = [actor.workers] if self.is_colocated else [actor.workers, sampler.workers]
        wait_for_all([on_workers(group).call(WorkerInterface.close_stream) for group in self.groups])
        payloads: list[Payload] = ["base", "adapters"] if sampler.spec.adapters else ["merged"]
        self._open_stream({payload: self._plan(payload) for payload in payloads}, cluster)

    def _plan(self, payload: Payload) -> list[RankPlan]:
        spec, bucket = self.sampler.spec, int(self.config.bucket_mb * 2**20)
        model = spec.adapters.model if spec.adapters and payload == "adapters" else spec.model
        offers = Remote[WeightSender](self.actor.workers, Role.ACTOR).call(WeightSender.offered_blocks, payload)
        wants = Remote[WeightReceiver](self.sampler.workers, Role.SAMPLER).call(WeightReceiver.wanted_blocks, payload)
        width = bytes_per_element(spec.dtype)
        routes = route_sync(
            model, offers.result(), wants.result(), is_colocated=self.is_colocated, width=width, bucket=bucket
        )
        loads_together = spec.rollout and not spec.rollout.urls
        return plan_sync(routes, model.tensor_shapes, bucket, self.sampler.parallel.tp if loads_together else 1)

    def _open_stream(self, plans: dict[Payload, list[RankPlan]], cluster: Cluster) -> None:
        """Give each rank its own part of the plans. Only those that send or receive join the process group."""
        numbers = range(sum(group.size for group in self.groups))
        members = [
            number
            for number in numbers
            if any(one.sends or one.receives for by_rank in plans.values() for one in by_rank[number].rounds)
        ]
        group_name, rendezvous = f"sync-{uuid.uuid4().hex}", cluster.rendezvous(self.actor.workers)
        specs = [
            StreamSpec(
                {payload: by_rank[number] for payload, by_rank in plans.items()},
                self.sampler.spec.dtype,
                self.sampler.spec.model.fp32_tensors,
                number,
                members,
                group_name,
                rendezvous,
                on_host=self.config.transport == "host",
            )
            for number in numbers
        ]
        calls = []
        for group in self.groups:
            own, specs = specs[: group.size], specs[group.size :]
            calls.append(on_workers(group).call_each(WorkerInterface.open_stream, [(spec,) for spec in own]))
        wait_for_all(calls)

    def _payloads(self, sampler_has_weights: bool) -> list[Payload]:
        if not self.sampler.spec.adapters:
            return ["merged"]
        if not sampler_has_weights:
            return ["base", "adapters"]
        return ["adapters"]

    def send(self, version: int, sampler_has_weights: bool) -> None:
        """Load the actor's present weights, which have had `version` updates, into the sampler."""
        for payload in self._payloads(sampler_has_weights):
            calls = [on_workers(group).call(WorkerInterface.sync_weights, version, payload) for group in self.groups]
            wait_for_all(calls[::-1])  # the sampler's first, since the actor's failure would only follow from it
