"""Generating with one rank of vLLM."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch.distributed as dist

from mindrl.errors import RunError
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.specs import EngineSpec
from mindrl.sampling.host_group import GLOO_OPTIONS, HostGroup
from mindrl.sampling.looping import LoopingSampler
from mindrl.sampling.vllm.engine import VllmEngine
from patches import Device

# Peers agree on their messages once a step, by an all-reduce on the host. New requests wait for this many passes.
_PASSES_PER_STEP = 4


@dataclass
class _Sequence:
    """What vLLM has streamed so far for one sample of a request."""

    request: Request
    position: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class _Replica:
    """A rank's `LLMEngine`, as the loop steps it. Only the rank that `answers` counts the work."""

    def __init__(self, rank: VllmEngine, answers: bool) -> None:
        self.rank, self.engine, self.answers = rank, rank.engine, answers
        self.sequences: dict[str, _Sequence] = {}
        self.finished: list[Response] = []
        # The device's stream on the thread that loads the weights.
        self.stream: Any = None

    @property
    def is_busy(self) -> bool:
        return bool(self.sequences)

    def submit(self, requests: list[Request]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for request in requests:
            settings = request.settings
            for position in request.positions:
                options = SamplingParams(
                    max_tokens=request.budget,
                    temperature=settings.temperature / self.rank.spec.temperature,
                    top_k=max(settings.top_k, 0),
                    top_p=settings.top_p,
                    min_p=settings.min_p,
                    seed=request.sample_seed(position),
                    stop_token_ids=sorted(settings.stop_ids),
                    ignore_eos=True,
                    logprobs=0,
                    detokenize=False,
                    output_kind=RequestOutputKind.DELTA,
                )
                name = f"{request.group}-{position}"
                self.sequences[name] = _Sequence(request, position)
                self.engine.add_request(
                    name,
                    {"type": "token", "prompt_token_ids": request.prompt_ids.tolist()},
                    options,
                    lora_request=self.rank.adapter,
                )

    def _finish(self, name: str, finish: Literal["stop", "length", "paused"], routes: Any = None) -> None:
        sequence = self.sequences.pop(name)
        if not self.answers:
            return
        request, ids = sequence.request, np.array(sequence.ids, dtype=np.int32)
        self.rank.count_work(request, sequence.position, len(ids))
        if self.rank.config.replay_routes and finish != "paused":
            routes = self.rank.checked_routes(routes, len(request.prompt_ids) + len(ids) - 1)
        logprobs = np.array(sequence.logprobs, np.float32)
        self.finished.append(Response(request.group, sequence.position, ids, logprobs, finish, routes))

    def _take(self, output: Any) -> None:
        sequence = self.sequences[output.request_id]
        (delta,) = output.outputs
        sequence.ids += delta.token_ids
        sequence.logprobs += [
            by_id[token].logprob for token, by_id in zip(delta.token_ids, delta.logprobs, strict=False)
        ]
        if not output.finished:
            return
        if delta.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a sample for the reason {delta.finish_reason!r}")
        self._finish(output.request_id, delta.finish_reason, delta.routed_experts)

    def step(self) -> None:
        # vLLM would give this thread a stream of its own, which nothing orders after the loading of the weights.
        with self.rank.device.api.stream(self.stream):
            for _ in range(_PASSES_PER_STEP):
                # Replicas that share experts all-reduce here, and an idle one then makes a dummy pass for the others.
                if not self.engine.has_unfinished_requests():
                    if self.sequences:
                        raise RunError(f"vLLM went idle without finishing {len(self.sequences)} sample(s)")
                    return
                for output in self.engine.step():
                    self._take(output)

    def _pause(self, names: list[str]) -> None:
        self.engine.abort_request(names)
        for name in names:
            self._finish(name, "paused")

    def pause(self) -> None:
        self._pause(list(self.sequences))

    def pause_group(self, group: int) -> None:
        self._pause([name for name, sequence in self.sequences.items() if sequence.request.group == group])


class VllmSampler(LoopingSampler, VllmEngine):
    """Steps the engine on the loop's thread. The loop is at rest whenever the engine loads weights, sleeps or wakes."""

    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        super().__init__(spec, device, on_progress)
        parallel, peer_count = spec.role_config.parallel, self.config.ranks_in_step
        answers = dist.get_rank() % (parallel.tp * parallel.pp) == 0
        peers = HostGroup(dist.new_subgroups(peer_count, **GLOO_OPTIONS)[0] if peer_count > 1 else None)
        self.replica = _Replica(self, answers)
        self.start_loop(self.replica, peers, answers, "vLLM")

    def start_sampling(self, requests: list[Request]) -> None:
        self.replica.stream = self.device.api.current_stream()
        super().start_sampling(requests)

    def close(self) -> None:
        self.end_loop()
        super().close()
