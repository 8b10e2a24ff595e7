"""The driver's handle on the sampler, be that the native one, vLLM or SGLang: requests out, responses back."""

import time

from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Rollout
from mindrl.errors import WorkerError
from mindrl.protocol.calls import Pending, Remote
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import NATIVE_SAMPLER, BorrowingSampler, InferenceEngine, Sampler
from mindrl.roles import Role
from mindrl.rollout.weight_sync import WeightSync

_LARGEST_LOGPROB = 1e30


class RolloutEngine:
    def __init__(self, config: Rollout, actor: RoleHandle, sampler: RoleHandle | None, cluster: Cluster) -> None:
        """Without a `sampler`, the native sampler generates with the actor's own weights, and nothing is synced."""
        self.config, self.actor, self.sampler = config, actor, sampler or actor
        self.weight_sync = WeightSync(config.sync, actor, sampler, cluster) if sampler else None
        self._native = Remote[BorrowingSampler](self.sampler.workers, NATIVE_SAMPLER)
        self._server = Remote[InferenceEngine](self.sampler.workers, Role.SAMPLER)
        self._ranks = Remote[Sampler](self.sampler.workers, Role.SAMPLER if config.uses_server else NATIVE_SAMPLER)
        # The number of updates that its weights have had; None while it has none.
        self.version: int | None = None
        self.asleep = config.colocates_engine
        # The request of each (group, position) that has no response yet.
        self.outstanding: dict[tuple[int, int], Request] = {}
        # Each group's replica, where its later turns find their earlier ones in the prefix cache.
        self._replica_of_group: dict[int, int] = {}
        # The longest prompt with its response since the weights were loaded.
        self._longest_sample = 0
        # The seconds spent collecting since the last response.
        self._waited = 0.0
        # Whether it has had requests since it was last released.
        self._is_in_use = False

    def load_weights(self, version: int) -> None:
        """Generate with the actor's present weights from now on. They have had `version` updates."""
        assert not self.outstanding
        self.release()
        if self.weight_sync and version != self.version:
            self.weight_sync.send(version, sampler_has_weights=self.version is not None)
        self.version, self._longest_sample = version, 0
        if self.asleep:
            self._server.call(InferenceEngine.wake).result()
            self.asleep = False

    def release(self) -> None:
        """Make an idle sampler start afresh, as it would in a resumed run. The native one also frees its memory."""
        if self.outstanding:
            return
        self._replica_of_group.clear()
        if self._is_in_use and not self.config.uses_server:
            self._native.call(BorrowingSampler.sleep, self._longest_sample).result()
        self._is_in_use = False

    def sleep(self) -> None:
        """Give the memory of colocated devices back to training."""
        if not self.config.max_staleness:
            self.release()
        if self.config.colocates_engine and not self.asleep:
            self._server.call(InferenceEngine.sleep).result()
            self.asleep = True
            if not self.config.keeps_weights_asleep:
                self.version = None

    def _replica_of_each_rank(self) -> list[int]:
        parallel, size = self.sampler.parallel, self.sampler.workers.size
        if self.config.urls:  # rank 0 speaks to all of the servers
            return [0] * size
        if self.config.uses_server:
            return [rank // (parallel.tp * parallel.pp) for rank in range(size)]
        # Decoding has no sequence to split, so context parallel ranks serve as further replicas.
        return [rank % (size // parallel.pp) // parallel.tp for rank in range(size)]

    @property
    def replica_count(self) -> int:
        """The copies of the model that generate independently."""
        return len(self.config.urls) or max(self._replica_of_each_rank()) + 1

    def submit(self, requests: list[Request]) -> None:
        """Start on `requests`. Groups are dealt to the replicas in turn, in the order in which they first come."""
        if not self.outstanding:
            self._waited = 0.0
        replicas = self._replica_of_each_rank()
        shares: list[list[Request]] = [[] for _ in range(max(replicas) + 1)]
        for request in requests:
            if request.group not in self._replica_of_group:
                self._replica_of_group[request.group] = len(self._replica_of_group) % len(shares)
            shares[self._replica_of_group[request.group]].append(request)
        self._is_in_use = True
        self._ranks.call_each(Sampler.start_sampling, [(shares[replica],) for replica in replicas]).result()
        for request in requests:
            for position in request.positions:
                self.outstanding[request.group, position] = request

    def collect(self) -> list[Response]:
        """The responses that have finished, after a short wait at most."""
        start = time.monotonic()
        responses = self._receive(self._ranks.call(Sampler.sample))
        self._waited = 0.0 if responses else self._waited + time.monotonic() - start
        if self.config.uses_server and self._waited > self.config.timeout:
            raise self._fault(
                f"finished none of {len(self.outstanding)} samples in {self.config.timeout:g} s (rollout.timeout)"
            )
        return responses

    def pause(self) -> list[Response]:
        """Every outstanding response, as far as it has got."""
        responses = self._receive(self._ranks.call(Sampler.pause)) if self.outstanding else []
        if self.outstanding:
            raise self._fault(f"lost {len(self.outstanding)} sample(s)")
        return responses

    def _receive(self, call: Pending[list[Response]]) -> list[Response]:
        responses = [response for of_rank in call.result() for response in of_rank]
        for response in responses:
            request = self.outstanding.pop((response.group, response.position), None)
            if request is None:
                raise self._fault("returned a sample that nobody asked for")
            if problem := self._problem(response, request):
                raise self._fault(f"returned {problem}")
            self._longest_sample = max(self._longest_sample, len(request.prompt_ids) + len(response.ids))
        if not self.outstanding:
            self._ranks.call(Sampler.stop_sampling).result()
        return responses

    def _problem(self, response: Response, request: Request) -> str | None:
        ids, logprobs = response.ids, response.logprobs
        if not len(ids) and response.finish != "paused":
            return "an empty sample"
        if len(ids) > request.budget:
            return f"{len(ids)} tokens, where {request.budget} were allowed"
        if len(logprobs) != len(ids):
            return f"{len(logprobs)} log-probs for {len(ids)} tokens"
        if ids.max(initial=0) >= self.actor.spec.model.shape.vocab_size:
            return "a token outside the vocabulary"
        if not (abs(logprobs) < _LARGEST_LOGPROB).all():
            return "a log-prob that is not finite"
        return None

    def _fault(self, text: str) -> WorkerError:
        return WorkerError(f"the {self.config.engine} engine {text}")
