"""The driver's side of weight sync. It plans and starts a sync; the weights go straight from rank to rank."""

from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Sync
from mindrl.protocol.calls import on_workers, wait_for_all
from mindrl.protocol.engines import TrainingEngine
from mindrl.protocol.weight_sync import BucketPlan, Payload, StreamSpec
from mindrl.protocol.worker import WorkerInterface
from mindrl.rollout.sync_plan import plan_sync


class WeightSync:
    def __init__(self, config: Sync, actor: RoleHandle, sampler: RoleHandle, cluster: Cluster) -> None:
        """Plan the buckets, and connect the ranks that take part."""
        self.config, self.actor, self.sampler = config, actor, sampler
        self.is_colocated = sampler.workers is actor.workers
        self.groups = [actor.workers] if self.is_colocated else [actor.workers, sampler.workers]
        self._open_stream(self._plan(), cluster)

    def _plan(self) -> dict[Payload, list[BucketPlan]]:
        spec, limit = self.sampler.spec, int(self.config.bucket_mb * 2**20)
        payloads: list[Payload] = ["base", "adapters"] if spec.adapters else ["merged"]
        plans = {}
        for payload in payloads:
            model = spec.adapters.model if spec.adapters and payload == "adapters" else spec.model
            offers = self.actor.engine.call(TrainingEngine.offered_blocks, payload).result()
            plans[payload] = plan_sync(model, offers, spec.dtype, limit)
        return plans

    def _open_stream(self, plans: dict[Payload, list[BucketPlan]], cluster: Cluster) -> None:
        """Its ranks are the actor's that send, and then the sampler's. Colocated, each of the actor's is both."""
        actor_ranks = range(self.actor.workers.size)
        if self.is_colocated:
            senders, receivers = list(actor_ranks), 0
        else:
            senders = sorted({rank for plan in plans.values() for bucket in plan for rank in bucket.senders})
            receivers = self.sampler.workers.size
        size, on_host = len(senders) + receivers, self.config.transport == "host"
        spec = StreamSpec(plans, senders, size, cluster.rendezvous(self.actor.workers), on_host)
        of_actor = [(spec, senders.index(rank) if rank in senders else None) for rank in actor_ranks]
        calls = [on_workers(self.actor.workers).call_each(WorkerInterface.open_stream, of_actor)]
        if not self.is_colocated:
            of_sampler = [(spec, rank) for rank in range(len(senders), size)]
            calls.append(on_workers(self.sampler.workers).call_each(WorkerInterface.open_stream, of_sampler))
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
