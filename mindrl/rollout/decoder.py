"""Continuous batching on one replica. All its ranks run this in step, and one of them draws the tokens."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress, count, islice
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from mindrl.errors import RunError
from mindrl.models.stream import TreeStream, length_multiple
from mindrl.planning.flops import Work
from mindrl.rollout.decode_stream import DecodeBatch, DecodeStream, Place
from mindrl.rollout.graphs import Graph, rounded_up
from mindrl.rollout.kv_cache import KVCache, PrefillStream
from mindrl.rollout.requests import Request, Response, SamplingSettings
from mindrl.rollout.sampling import draw_tokens


@dataclass
class _Sequence:
    request: Request
    position: int
    prompt_slot: int = 0
    # The tokens of its prompt that are in the cache's prefix.
    shared: int = 0
    # Sequences of one label are equal so far.
    label: int = 0
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @cached_property
    def uniforms(self) -> np.ndarray:
        """One for each token that it may draw."""
        request = self.request
        generator = np.random.default_rng([*request.seed, self.position])
        return generator.random(request.drawn + request.budget)[request.drawn :]

    def place(self, slot: int) -> Place:
        return Place(self.shared, self.prompt_slot, len(self.request.prompt_ids) - self.shared, slot, len(self.ids))

    def response(self, finish: Literal["stop", "length", "paused"]) -> Response:
        arrays = np.array(self.ids, dtype=np.int32), np.array(self.logprobs, dtype=np.float32)
        return Response(self.request.group, self.position, *arrays, finish)


def _free_slots(used: set[int], wanted: int) -> list[int]:
    return list(islice((slot for slot in count() if slot not in used), wanted))


class Decoder:
    settings: SamplingSettings

    def __init__(self, network: Any, prefill_budget: int, captures: bool = False) -> None:
        self.network, self.prefill_budget, self.device = network, prefill_budget, network.device
        self.cache, self.labels = KVCache(), count()
        self.graph = Graph(self.device, self._decode_logits) if captures and self.device.can_capture else None
        # Ranks that share experts must make the same passes, and so agree before each.
        self.shares_experts = network.layout.ep * network.layout.etp > 1
        self.passes_per_wait = 1 if self.shares_experts else self.device.passes_per_wait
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
        outstanding = len(self.running) + len(self.ready) + sum(request.count for request in self.waiting)
        longest = max((request.budget for request in requests), default=0)
        self.cache.responses.reserve(min(outstanding, settings.max_sequences), longest)

    def advance(self, passes: int) -> list[Response]:
        """Run about `passes` forward passes, and return the responses that they finished."""
        for _ in range(max(passes // self.passes_per_wait, 1)):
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
        unstarted = [_Sequence(request, position) for request in self.waiting for position in request.positions]
        paused = [sequence.response("paused") for sequence in (*self.running.values(), *self.ready, *unstarted)]
        for held in (self.waiting, self.ready, self.running):
            held.clear()
        return paused

    def _any_work(self) -> bool:
        busy = bool(self.waiting or self.ready or self.running)
        if not self.shares_experts:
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
        if not self.running:
            self.cache.choose_prefix([request.prompt_ids for request in (*requests, *islice(self.waiting, 256))])
        slots = _free_slots({sequence.prompt_slot for sequence in self.running.values()}, len(requests))
        logits = self._prompt_logits([request.prompt_ids for request in requests], slots)
        if logits is not None:
            rows = np.repeat(np.arange(len(requests)), [request.count for request in requests])
            logits = logits.index_select(0, torch.tensor(rows, device=logits.device))
        sequences = []
        for request, slot in zip(requests, slots, strict=True):
            shared, label = self.cache.shared_length(request.prompt_ids), next(self.labels)
            sequences += [_Sequence(request, position, slot, shared, label) for position in request.positions]
        going_on = self._extend(sequences, [self._draw(logits, self._uniforms(sequences, 1)[0])])
        self.ready += compress(sequences, going_on)

    def _count(self, work: Work) -> None:
        if self.network.rank.tp == self.network.rank.pp == 0:
            self.network.work = self.network.work.plus(work)

    def _prompt_logits(self, prompts: list[np.ndarray], slots: list[int]) -> Tensor | None:
        stream = PrefillStream(self.network.config, self.cache, prompts, slots)
        self._count(Work(len(stream.tokens), stream.attended_pairs, len(prompts)))
        return self.network.logits(stream, stream.last_rows)

    def _decode_logits(self, batch: DecodeBatch) -> Any:
        """Of each sequence, on the last stage."""
        stream = DecodeStream(self.network.config, batch)
        logits = self.network.logits(stream, torch.arange(len(stream.tokens), device=stream.tokens.device))
        return None if logits is None else logits.index_select(0, stream.row_of)

    def _batch(self, passes: int) -> DecodeBatch:
        rows: dict[int, int] = {}
        # Sequences may part at any token, so they share a row only where the host sees each.
        row_of = [
            rows.setdefault(sequence.label if self.passes_per_wait == 1 else slot, len(rows))
            for slot, sequence in self.running.items()
        ]
        batch = DecodeBatch(
            self.cache,
            [sequence.place(slot) for slot, sequence in self.running.items()],
            [sequence.ids[-1] for sequence in self.running.values()],
            row_of,
            passes,
            length_multiple(self.network.config, context_parallel=False),
            rounded_up if self.graph else int,
            self.device.torch_device,
        )
        for done in range(passes):
            self._count(Work(len(rows), batch.attended_pairs + done * len(rows), len(rows)))
        return batch

    def _next_tokens(self, sequences: list[_Sequence]) -> list[Tensor]:
        """Several passes with no wait for the device. What follows a sequence's end is thrown away."""
        passes = min(self.passes_per_wait, *(one.request.budget - len(one.ids) for one in sequences))
        batch, drawn = self._batch(passes), list[Tensor]()
        for uniforms in self._uniforms(sequences, passes):
            if drawn:
                batch.move_on(drawn[-1][:, 0].long())
            drawn.append(self._draw(self.graph.logits(batch) if self.graph else self._decode_logits(batch), uniforms))
        return drawn

    def _decode(self) -> None:
        sequences = list(self.running.values())
        self.running = dict(compress(self.running.items(), self._extend(sequences, self._next_tokens(sequences))))

    def _idle(self) -> None:
        stream = TreeStream(self.network.config, self.network.pack([], context_parallel=False), context_parallel=False)
        self.network.logits(stream, stream.tokens[:1])

    def _uniforms(self, sequences: list[_Sequence], passes: int) -> Tensor:
        numbers = np.stack([one.uniforms[len(one.ids) : len(one.ids) + passes] for one in sequences], 1)
        return torch.tensor(numbers.astype(np.float32), device=self.device.torch_device)

    def _draw(self, logits: Tensor | None, uniforms: Tensor) -> Tensor:
        """[sequences, (token, log-prob)], on every rank. Ids are exact in fp32 up to 2^24."""
        if self.draws_tokens:
            assert logits is not None
            tokens, logprobs = draw_tokens(logits[: len(uniforms)], uniforms, self.settings)
            drawn = torch.stack([tokens.float(), logprobs], 1)
        else:
            drawn = uniforms.new_empty(len(uniforms), 2)
        if self.replica.size() > 1:
            dist.broadcast(drawn, self.drawing_rank, self.replica)
        return drawn

    def _extend(self, sequences: list[_Sequence], drawn: list[Tensor]) -> list[bool]:
        """Add the passes' tokens to each sequence, and say which go on."""
        going_on, labels = [], defaultdict[tuple[int, ...], int](self.labels.__next__)
        for sequence, own in zip(sequences, torch.stack(drawn, 1).tolist(), strict=True):
            for token, logprob in own:
                if math.isnan(logprob):
                    raise RunError(
                        "the model's logits are not finite, so it cannot sample; check its weights and model.dtype"
                    )
                sequence.ids.append(int(token))
                sequence.logprobs.append(logprob)
                if stopped := int(token) in self.settings.stop_ids:
                    break
            sequence.label = labels[(sequence.label, *sequence.ids[-len(own) :])]
            going_on.append(not stopped and len(sequence.ids) < sequence.request.budget)
            if not going_on[-1]:
                self.finished.append(sequence.response("stop" if stopped else "length"))
        return going_on


class UncachedDecoder(Decoder):
    """For a model that does not take our attention: every pass computes its sequences from their start."""

    def _prompt_logits(self, prompts: list[np.ndarray], slots: list[int]) -> Tensor | None:
        packed = self.network.pack(prompts, context_parallel=False)
        stream = TreeStream(self.network.config, packed, context_parallel=False)
        self._count(Work(len(stream.tokens), stream.attended_pairs, len(prompts)))
        return self.network.logits(stream, stream.to_device(np.array([path[-1] for path in packed.paths])))

    def _next_tokens(self, sequences: list[_Sequence]) -> list[Tensor]:
        logits = self._prompt_logits([np.append(one.request.prompt_ids, one.ids) for one in sequences], [])
        return [self._draw(logits, self._uniforms(sequences, 1)[0])]
