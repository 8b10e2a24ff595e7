"""Continuous batching on one replica. All its ranks run this in step, and one of them draws the tokens."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindrl.models.stream import TreeStream
from mindrl.rollout.kv_cache import DecodeStream, KVStore, PrefillStream
from mindrl.rollout.requests import Request, Response, SamplingSettings
from mindrl.rollout.sampling import draw_tokens


@dataclass
class _Sequence:
    request: Request
    position: int
    prompt_slot: int
    random: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    def response(self, finish: Literal["stop", "length", "paused"]) -> Response:
        arrays = np.array(self.ids, dtype=np.int32), np.array(self.logprobs, dtype=np.float32)
        return Response(self.request.group, self.position, *arrays, finish)


def _generator(request: Request, position: int) -> np.random.Generator:
    generator = np.random.default_rng([*request.seed, position])
    generator.random(request.drawn)
    return generator


def _free_slots(used: set[int], wanted: int) -> list[int]:
    return list(islice((slot for slot in count() if slot not in used), wanted))


class Decoder:
    settings: SamplingSettings

    def __init__(self, network: Any, prefill_budget: int) -> None:
        self.network, self.prefill_budget = network, prefill_budget
        self.prompts, self.responses = KVStore(), KVStore()
        self.waiting: deque[Request] = deque()
        # Sequences whose prompt is stored and whose first token is drawn, in need of a slot.
        self.ready: deque[_Sequence] = deque()
        self.running: dict[int, _Sequence] = {}
        self.finished: list[Response] = []
        self.replica = parallel_state.get_model_parallel_group()
        self.drawing_rank = dist.get_process_group_ranks(self.replica)[-1]
        self.draws_tokens = dist.get_rank() == self.drawing_rank

    def submit(self, requests: list[Request], settings: SamplingSettings) -> None:
        assert not (self.waiting or self.ready or self.running) or settings == self.settings
        self.settings = settings
        self.waiting += requests

    def advance(self, passes: int) -> list[Response]:
        """Run up to `passes` forward passes, and return the responses that they finished."""
        for _ in range(passes):
            if not self._any_work():
                break
            free = self.settings.max_sequences - len(self.running)
            for slot in _free_slots(set(self.running), min(free, len(self.ready))):
                self.running[slot] = self.ready.popleft()
            if joining := self._joining():
                self._prefill(joining)
            elif self.running:
                self._decode()
            else:
                self._idle()
        finished, self.finished = self.finished, []
        return finished

    def pause(self) -> list[Response]:
        unstarted = [
            _Sequence(one, position, 0, _generator(one, position)) for one in self.waiting for position in one.positions
        ]
        paused = [sequence.response("paused") for sequence in (*self.running.values(), *self.ready, *unstarted)]
        for held in (self.waiting, self.ready, self.running):
            held.clear()
        return paused

    def _any_work(self) -> bool:
        busy = bool(self.waiting or self.ready or self.running)
        layout = self.network.layout
        if layout.ep * layout.etp == 1:
            return busy
        # This rank's experts also serve other replicas, so it stays until all are done.
        flag = torch.tensor(float(busy), device=self.network.device.torch_device)
        dist.all_reduce(flag)
        return bool(flag)

    def _joining(self) -> list[Request]:
        free = self.settings.max_sequences - len(self.running)
        # A prefill costs a pass of its own, so wait until a quarter of the batch is free.
        if self.ready or 4 * free < self.settings.max_sequences:
            return []
        joining: list[Request] = []
        tokens = 0
        while self.waiting and free > 0:
            tokens += len(self.waiting[0].prompt_ids)
            if joining and tokens > self.prefill_budget:
                break
            joining.append(self.waiting.popleft())
            free -= joining[-1].count
        return joining

    def _prefill(self, requests: list[Request]) -> None:
        slots = _free_slots({sequence.prompt_slot for sequence in self.running.values()}, len(requests))
        logits = self._prompt_logits([request.prompt_ids for request in requests], slots)
        if logits is not None:
            logits = logits.repeat_interleave(torch.tensor([one.count for one in requests], device=logits.device), 0)
        sequences = [
            _Sequence(request, position, slot, _generator(request, position))
            for request, slot in zip(requests, slots, strict=True)
            for position in request.positions
        ]
        going_on = self._extend(sequences, logits)
        self.ready += [sequence for sequence, goes_on in zip(sequences, going_on, strict=True) if goes_on]

    def _prompt_logits(self, prompts: list[np.ndarray], slots: list[int]) -> Tensor | None:
        stream = PrefillStream(self.network.config, self.prompts, prompts, slots)
        return self.network.logits(stream, stream.last_rows)

    def _next_logits(self) -> Tensor | None:
        rows = [
            (s.ids[-1], s.prompt_slot, len(s.request.prompt_ids), slot, len(s.ids)) for slot, s in self.running.items()
        ]
        stream = DecodeStream(
            self.network.config, self.prompts, self.responses, np.array(rows), self.settings.max_new_tokens
        )
        return self.network.logits(stream, stream.last_rows)

    def _decode(self) -> None:
        going_on = self._extend(list(self.running.values()), self._next_logits())
        self.running = dict(item for item, goes_on in zip(self.running.items(), going_on, strict=True) if goes_on)

    def _idle(self) -> None:
        stream = TreeStream(self.network.config, self.network.pack([], context_parallel=False), context_parallel=False)
        self.network.logits(stream, stream.tokens[:1])

    def _extend(self, sequences: list[_Sequence], logits: Tensor | None) -> list[bool]:
        """Add a token to each sequence, and say which go on."""
        device, settings = self.network.device.torch_device, self.settings
        if self.draws_tokens:
            assert logits is not None
            uniforms = torch.tensor([sequence.random.random() for sequence in sequences], device=device)
            tokens, logprobs = draw_tokens(logits, uniforms, settings)
            drawn = torch.stack([tokens.float(), logprobs], 1)  # ids are exact in fp32 up to 2^24
        else:
            drawn = torch.empty(len(sequences), 2, device=device)
        if self.replica.size() > 1:
            dist.broadcast(drawn, self.drawing_rank, self.replica)

        going_on = []
        for sequence, (token, logprob) in zip(sequences, drawn.tolist(), strict=True):
            sequence.ids.append(int(token))
            sequence.logprobs.append(logprob)
            stopped = int(token) in settings.stop_ids
            going_on.append(not stopped and len(sequence.ids) < sequence.request.budget)
            if not going_on[-1]:
                self.finished.append(sequence.response("stop" if stopped else "length"))
        return going_on


class UncachedDecoder(Decoder):
    """For a model that does not take our attention: every pass computes its sequences from their start."""

    def _prompt_logits(self, prompts: list[np.ndarray], slots: list[int]) -> Tensor | None:
        packed = self.network.pack(prompts, context_parallel=False)
        stream = TreeStream(self.network.config, packed, context_parallel=False)
        return self.network.logits(stream, stream.to_device(np.array([path[-1] for path in packed.paths])))

    def _next_logits(self) -> Tensor | None:
        return self._prompt_logits([np.append(one.request.prompt_ids, one.ids) for one in self.running.values()], [])
