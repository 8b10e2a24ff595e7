"""The driver's side of a rollout engine, whichever kind its ranks are."""

import time
from typing import Any

from mindrl.cluster.interface import Cluster, Pending
from mindrl.config.schema import Rollout
from mindrl.errors import WorkerError
from mindrl.rollout.requests import NATIVE_SAMPLER, Request, Response
from mindrl.rollout.sync.plan import plan_sync
from mindrl.training.role import RoleHandle


class RolloutEngine:
    def __init__(self, config: Rollout, actor: RoleHandle, sampler: RoleHandle | None, cluster: Cluster) -> None:
        self.config, self.actor, self.sampler = config, actor, sampler or actor
        # The number of updates that its weights have had; None while it has none.
        self.version: int | None = None
        self.asleep = config.shares_devices
        self.outstanding: dict[tuple[int, int], Request] = {}
        # Each group's replica, where its later turns find their earlier ones in the cache.
        self.placement: dict[int, int] = {}
        # The longest prompt with its response since the weights were loaded.
        self.longest_sample = 0
        # The seconds spent collecting since the last response.
        self.waited = 0.0
        # The name under which its ranks know the sampler, and whether a native one holds weights and cached prefixes.
        self.name, self.is_in_use = self.sampler.name if config.uses_server else NATIVE_SAMPLER, False
        self.groups = [actor.workers, *[self.sampler.workers] * (self.sampler.workers is not actor.workers)]
        if sampler:
            self._open_stream(cluster)

    def _open_stream(self, cluster: Cluster) -> None:
        actor, spec = self.actor, self.sampler.spec
        models = {"base": spec.model, "adapters": spec.adapters.model} if spec.adapters else {"merged": spec.model}
        plans, limit = {}, int(self.config.sync.bucket_mb * 2**20)
        for payload, model in models.items():
            plans[payload] = plan_sync(model, actor.everywhere("offered_blocks", payload).result(), spec.dtype, limit)
        owners = {rank for plan in plans.values() for bucket in plan for rank in bucket.senders}
        apart = len(self.groups) > 1
        senders = sorted(owners if apart else range(actor.workers.size))
        places = [[senders.index(rank) if rank in senders else None for rank in range(actor.workers.size)]]
        places += [list(range(len(senders), len(senders) + self.sampler.workers.size))] * apart
        common = plans, senders, len(senders) + apart * self.sampler.workers.size, cluster.meeting(actor.workers)
        on_host = self.config.sync.transport == "host"
        calls = [
            group.submit(None, "open_stream", [(*common, place, on_host) for place in own])
            for group, own in zip(self.groups, places, strict=True)
        ]
        for call in calls:
            call.result()

    def load_weights(self, version: int) -> None:
        """Sample from the actor's present weights, which have had `version` updates."""
        assert not self.outstanding
        self.release()
        if self.sampler is not self.actor and version != self.version:
            for payload in (
                ["base"] * (self.version is None) + ["adapters"] if self.sampler.spec.adapters else ["merged"]
            ):
                calls = [group.submit(None, "sync_weights", [(version, payload)] * group.size) for group in self.groups]
                for call in reversed(calls):  # the sampler's first, since the actor's failure would only follow from it
                    call.result()
        self.version, self.longest_sample = version, 0
        if self.asleep:
            self.sampler.everywhere("wake").result()
            self.asleep = False

    def _everywhere(self, method: str, *arguments: Any) -> Pending:
        return self.sampler.workers.submit(self.name, method, [arguments] * self.sampler.workers.size)

    def release(self) -> None:
        """Make an idle sampler start afresh, as it would in a resumed run. The native one also frees its memory."""
        if self.outstanding:
            return
        self.placement.clear()
        if self.is_in_use and not self.config.uses_server:
            self._everywhere("sleep", self.longest_sample).result()
        self.is_in_use = False

    def sleep(self) -> None:
        """Give shared devices back to training."""
        if not self.config.max_staleness:
            self.release()
        if self.config.shares_devices and not self.asleep:
            self.sampler.everywhere("sleep").result()
            self.asleep, self.version = True, self.version if self.config.keeps_weights_asleep else None

    def _replicas(self) -> list[int]:
        """Each rank's."""
        parallel, size = self.sampler.parallel, self.sampler.workers.size
        if self.config.urls:
            return [0] * size
        if self.config.uses_server:
            return [rank // (parallel.tp * parallel.pp) for rank in range(size)]
        # Decoding has no sequence to split, so context parallel ranks serve as further replicas.
        return [rank % (size // parallel.pp) // parallel.tp for rank in range(size)]

    @property
    def replica_count(self) -> int:
        return len(self.config.urls) or max(self._replicas()) + 1

    def submit(self, requests: list[Request]) -> None:
        """Groups are dealt to the replicas in the order in which they first come."""
        if not self.outstanding:
            self.waited = 0.0
        replicas = self._replicas()
        shares: list[list[Request]] = [[] for _ in range(max(replicas) + 1)]
        for request in requests:
            shares[self.placement.setdefault(request.group, len(self.placement) % len(shares))].append(request)
        self.is_in_use = True
        self.sampler.workers.submit(self.name, "start_sampling", [(shares[one],) for one in replicas]).result()
        self.outstanding.update({(one.group, position): one for one in requests for position in one.positions})

    def collect(self) -> list[Response]:
        """What has finished after a short while."""
        start, responses = time.monotonic(), self._take("sample")
        self.waited = 0.0 if responses else self.waited + time.monotonic() - start
        if self.config.uses_server and self.waited > self.config.timeout:
            raise self._fault(
                f"finished none of {len(self.outstanding)} samples in {self.config.timeout:g} s (rollout.timeout)"
            )
        return responses

    def pause(self) -> list[Response]:
        """Every outstanding response, as far as it has got."""
        responses = self._take("pause") if self.outstanding else []
        if self.outstanding:
            raise self._fault(f"lost {len(self.outstanding)} sample(s)")
        return responses

    def _take(self, method: str) -> list[Response]:
        responses = [one for part in self._everywhere(method).result() for one in part]
        for response in responses:
            request = self.outstanding.pop((response.group, response.position), None)
            if problem := self._problem(response, request):
                raise self._fault(f"returned {problem}")
            assert request
            self.longest_sample = max(self.longest_sample, len(request.prompt_ids) + len(response.ids))
        if not self.outstanding:
            self._everywhere("stop_sampling").result()
        return responses

    def _problem(self, response: Response, request: Request | None) -> str | None:
        ids = response.ids
        if request is None:
            return "a sample that nobody asked for"
        faults: list[tuple[Any, str]] = [
            (not len(ids) and response.finish != "paused", "an empty sample"),
            (len(ids) > request.budget, f"{len(ids)} tokens, where {request.budget} were allowed"),
            (len(response.logprobs) != len(ids), f"{len(response.logprobs)} log-probs for {len(ids)} tokens"),
            (ids.max(initial=0) >= self.actor.spec.model.shape.vocab_size, "a token outside the vocabulary"),
            (not (abs(response.logprobs) < 1e30).all(), "a log-prob that is not finite"),
        ]
        return next((text for found, text in faults if found), None)

    def _fault(self, text: str) -> WorkerError:
        return WorkerError(f"the {self.config.engine} engine {text}")
