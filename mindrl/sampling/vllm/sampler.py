"""Generating with one rank of vLLM."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch.distributed as dist

from mindrl.errors import RunError
from mindrl.protocol.requests import Request, Response
from mindrl.protocol.specs import EngineSpec
from mindrl.sampling.vllm.engine import VllmEngine
from patches import Device

# What has finished is handed in this often, so that scoring overlaps with sampling.
_PASSES_PER_CALL = 16


@dataclass
class _Sequence:
    """What vLLM has streamed so far for one sample of a request."""

    request: Request
    position: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class VllmSampler(VllmEngine):
    """It runs only while `sample` steps it."""

    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        super().__init__(spec, device, on_progress)
        parallel = spec.role_config.parallel
        # Whether this is the rank of its replica that returns the responses.
        self.answers = dist.get_rank() % (parallel.tp * parallel.pp) == 0
        self.sequences: dict[str, _Sequence] = {}

    def start_sampling(self, requests: list[Request]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for request in requests:
            settings = request.settings
            for position in request.positions:
                options = SamplingParams(
                    max_tokens=request.budget,
                    temperature=settings.temperature / self.spec.temperature,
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
                    lora_request=self.adapter,
                )

    def _response(self, name: str, finish: Literal["stop", "length", "paused"], routes: Any = None) -> Response:
        sequence = self.sequences.pop(name)
        request, ids = sequence.request, np.array(sequence.ids, dtype=np.int32)
        if self.answers:
            self.count_work(request, sequence.position, len(ids))
        if self.config.replay_routes and finish != "paused":
            routes = self.checked_routes(routes, len(request.prompt_ids) + len(ids) - 1)
        return Response(request.group, sequence.position, ids, np.array(sequence.logprobs, np.float32), finish, routes)

    def sample(self) -> list[Response]:
        responses = []
        for _ in range(_PASSES_PER_CALL):
            if not self.engine.has_unfinished_requests():
                if self.sequences:
                    raise RunError(f"vLLM went idle without finishing {len(self.sequences)} sample(s)")
                break
            for output in self.engine.step():
                sequence = self.sequences[output.request_id]
                (delta,) = output.outputs
                sequence.ids += delta.token_ids
                sequence.logprobs += [
                    by_id[token].logprob for token, by_id in zip(delta.token_ids, delta.logprobs, strict=False)
                ]
                if not output.finished:
                    continue
                if delta.finish_reason not in ("stop", "length"):
                    raise RunError(f"vLLM ended a sample for the reason {delta.finish_reason!r}")
                responses.append(self._response(output.request_id, delta.finish_reason, delta.routed_experts))
            self.on_progress()
        return responses if self.answers else []

    def pause(self) -> list[Response]:
        self.engine.abort_request(list(self.sequences))
        responses = [self._response(name, "paused") for name in list(self.sequences)]
        return responses if self.answers else []
