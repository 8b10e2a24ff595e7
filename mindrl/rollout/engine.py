"""The driver's handle on the sampler, be that the native one, vLLM or SGLang: requests out, responses back."""

import logging
import time

from mindrl.cluster.interface import Cluster
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Rollout
from mindrl.errors import WorkerError
from mindrl.protocol.calls import Pending, Remote, on_workers, wait_for_all
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.sampler import NATIVE_SAMPLER, BorrowingSampler, InferenceEngine, ServerLauncher
from mindrl.protocol.worker import WorkerInterface
from mindrl.roles import Role
from mindrl.rollout.replicas import PeerGroup, Replicas
from mindrl.rollout.weight_sync import WeightSync

log = logging.getLogger("mindrl")
_LARGEST_LOGPROB = 1e30


class RolloutEngine:
    """Checks what the replicas return, gives them their weights, and starts one again that has died."""

    def __init__(self, config: Rollout, actor: RoleHandle, sampler: RoleHandle | None, cluster: Cluster) -> None:
        """Without a `sampler`, the native sampler generates with the actor's own weights, and nothing is synced."""
        self.config, self.actor, self.sampler, self.cluster = config, actor, sampler or actor, cluster
        self.weight_sync = WeightSync(config.sync, actor, sampler, cluster) if sampler else None
        self._native = Remote[BorrowingSampler](self.sampler.workers, NATIVE_SAMPLER)
        self._server = Remote[ServerLauncher](self.sampler.workers, Role.SAMPLER)
        self._replicas = Replicas(config, self.sampler, self._start_again)
        # The number of updates that its weights have had; None while it has none.
        self.version: int | None = None
        self.asleep = config.colocates_engine
        # The request of each (group, position) that has no response yet.
        self.outstanding: dict[tuple[int, int], Request] = {}
        # The calls in which the replacements of dead replicas start. Those serve from the next `load_weights` on.
        self._starting: list[Pending[None]] = []
        # The longest prompt with its response since the weights were loaded.
        self._longest_sample = 0
        # The seconds spent collecting since the last response.
        self._waited = 0.0

    def load_weights(self, version: int) -> None:
        """Generate with the actor's present weights from now on. They have had `version` updates."""
        assert not self.outstanding
        self.release()
        if self.is_restarting:
            self._admit_replacements()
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
        if self._replicas.are_in_use and not self.config.uses_server:
            self._native.call(BorrowingSampler.sleep, self._longest_sample).result()
        self._replicas.start_afresh()

    def sleep(self) -> None:
        """Give the memory of colocated devices back to training."""
        self.release()
        if self.config.colocates_engine and not self.asleep:
            self._replicas.call_all(InferenceEngine.sleep)
            self.asleep = True
            if not self.config.keeps_weights_asleep:
                self.version = None

    @property
    def replica_count(self) -> int:
        """The copies of the model that generate independently."""
        return len(self.config.urls) or self._replicas.count

    @property
    def has_replicas(self) -> bool:
        """Whether some replica can generate. If not, only `load_weights` helps."""
        return bool(self._replicas.serving)

    @property
    def is_restarting(self) -> bool:
        """Whether a replica has died, and its replacement waits for `load_weights`."""
        return bool(self._starting)

    def check_replicas(self) -> None:
        """Find the replicas of vLLM or SGLang that have died while nothing was asked of them."""
        if self.config.uses_server and not self.outstanding:
            self._replicas.rest()

    def _start_again(self, peers: PeerGroup, error: WorkerError) -> None:
        """Begin to replace ranks that have failed, or raise their `error` if only a restart of the run can help."""
        config, workers = self.config, self.sampler.workers
        # Replicas that die together, as those of one node do, are one restart.
        cost = 0 if self.is_restarting else 1
        if self.cluster.restarts_left < cost:
            raise error
        if config.colocates_engine and error.server:
            self._starting.append(self._server.call_some(ServerLauncher.relaunch, dict.fromkeys(peers.ranks, ())))
        elif config.uses_server and config.devices and (joining := self.cluster.replace_workers(workers, peers.ranks)):
            arguments = dict.fromkeys(peers.ranks, (Role.SAMPLER, self.sampler.spec))
            self._starting += [joining, on_workers(workers).call_some(WorkerInterface.add_engine, arguments)]
        else:
            raise error
        self.cluster.restarts_left -= cost
        message = "%s; starting that replica again, and drawing its samples again (%d more restarts allowed)"
        log.warning(message, error, self.cluster.restarts_left)

    def _admit_replacements(self) -> None:
        """Wait until they have started. They have dummy weights, and a colocated one is asleep."""
        wait_for_all(self._starting)
        self._starting = []
        if self.config.devices:  # the new processes are in no process group with the actor's
            self.weight_sync = WeightSync(self.config.sync, self.actor, self.sampler, self.cluster)
        self.version, self.asleep = None, self.config.colocates_engine
        self._replicas.serve_with_all()

    def submit(self, requests: list[Request]) -> None:
        """Queue `requests`. Each starts once a replica has room for its group."""
        if not self.outstanding:
            self._waited = 0.0
        for request in requests:
            for position in request.positions:
                self.outstanding[request.group, position] = request
        self._replicas.submit(requests)

    def collect(self) -> list[Response]:
        """The responses that have finished, after a short wait at most.

        Some may be `paused`, and are to be asked for again: their replica has died, or another has more room for them.
        """
        start = time.monotonic()
        responses = self._receive(self._replicas.collect())
        self._waited = 0.0 if responses else self._waited + time.monotonic() - start
        # With `urls` the call may be queued behind an update, and each HTTP request has this timeout of its own.
        if self.config.uses_server and not self.config.urls and self._waited > self.config.timeout:
            raise self._fault(
                f"finished none of {len(self.outstanding)} samples in {self.config.timeout:g} s (rollout.timeout)"
            )
        return responses

    def withdraw(self) -> list[Response]:
        """The samples that no replica has yet, as `paused`."""
        return self._receive(self._replicas.withdraw()) if self.outstanding else []

    def pause(self) -> list[Response]:
        """Every outstanding response, as far as it has got."""
        responses = self._receive(self._replicas.pause()) if self.outstanding else []
        if self.outstanding:
            raise self._fault(f"lost {len(self.outstanding)} sample(s)")
        return responses

    def _receive(self, responses: list[Response]) -> list[Response]:
        for response in responses:
            request = self.outstanding.pop((response.group, response.position), None)
            if request is None:
                raise self._fault("returned a sample that nobody asked for")
            if problem := self._problem(response, request):
                raise self._fault(f"returned {problem}")
            self._longest_sample = max(self._longest_sample, len(request.prompt_ids) + len(response.ids))
        if not self.outstanding:
            self._replicas.rest()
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
