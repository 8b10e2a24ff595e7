"""The driver's side of a traced pass: samples out to the replicas, and the ranks' records joined into one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from mindrl.cluster.role_handle import RoleHandle
from mindrl.data.sample import Sample
from mindrl.doctor.rank_trace import LinearLoss, PassOrder, RankTrace, trace_pass
from mindrl.doctor.taps import Point
from mindrl.protocol.calls import on_workers
from mindrl.protocol.worker import WorkerInterface
from mindrl.reporting.metrics import by_group

_GROUPS, _SAMPLES_OF_A_GROUP = 4, 2
# float16's loss scale halves at each overflow.
_MOST_OVERFLOWS = 16


@dataclass
class Record:
    """What a pass gave, on the device or on CPU. Hidden states and their gradients are [stream, hidden]."""

    values: dict[Point, Tensor] = field(default_factory=dict)
    gradients: dict[Point, Tensor] = field(default_factory=dict)
    # Of each trained weight's gradient.
    sketches: dict[str, Tensor] = field(default_factory=dict)
    # `logprobs` and `entropy` at all live tokens.
    outputs: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Trace:
    """A device's record, and what the CPU needs to repeat the pass. The replicas' streams lie end to end."""

    record: Record
    samples: list[Sample]
    # Where each sample's tokens are in the stream.
    paths: list[np.ndarray]
    # For each token of the stream, the number of micro-batches, over all replicas, that computed it.
    copies: Tensor
    loss: LinearLoss
    loss_scale: float
    position_stride: int
    layer_outputs: int


def _cut(sample: Sample, limit: int) -> Sample:
    """Its first tokens. Where the prompt leaves too few, the prompt's last stand as a response."""
    tokens = np.concatenate([sample.prompt_ids, sample.response_ids])[:limit]
    start = min(len(sample.prompt_ids), max(limit * 3 // 4, 1))
    routes = None if sample.routes is None else sample.routes[: len(tokens) - 1]
    return Sample(sample.group, tokens[:start], tokens[start:], routes=routes)


def choose_samples(samples: Sequence[Sample], limit: int) -> list[list[Sample]]:
    """A few groups of a few samples, each with a weight in the loss for every token."""
    groups = by_group([sample for sample in samples if len(sample.response_ids)])[:_GROUPS]
    chosen = [[_cut(sample, limit) for sample in group[:_SAMPLES_OF_A_GROUP]] for group in groups]
    flat, random = [sample for group in chosen for sample in group], np.random.default_rng(0)
    tokens = sum(sample.live_count for sample in flat)
    for sample in flat:
        sample.columns["weights"] = (random.uniform(-0.5, 1.5, sample.live_count) / tokens).astype(np.float32)
    return chosen


class Tracer:
    """Replicas take turns at two micro-batches, so that the CPU's work does not grow with their number."""

    def __init__(self, actor: RoleHandle, groups: list[list[Sample]], loss: LinearLoss, position_stride: int) -> None:
        self.actor, self.loss, parallel = actor, loss, actor.parallel
        # A model that pads its samples takes no positions.
        self.position_stride = position_stride if actor.shares_prefixes else 1
        shares = np.array_split(np.arange(len(groups)), min(2, actor.dp, len(groups)))
        self.batches = [[sample for index in share for sample in groups[index]] for share in shares]
        self.repeats = max(2, parallel.pp)
        # The stream is cut by CP, and then by TP under sequence parallelism.
        self.tp_parts = parallel.tp if parallel.sequence_parallel else 1
        self.lengths: list[int] = []

    def _place(self, rank: int) -> tuple[int, int]:
        """A rank's replica, and its part of that replica's stream."""
        tp, cp = self.actor.parallel.tp, self.actor.parallel.cp
        return rank // (tp * cp) % self.actor.dp, rank // tp % cp * self.tp_parts + rank % self.tp_parts

    def _own_part(self, tensors: Mapping[Point, Tensor], rank: int) -> dict[Point, Tensor]:
        replica, part = self._place(rank)
        batch, parts = replica % len(self.batches), self.actor.parallel.cp * self.tp_parts
        return {point: whole.split(self.lengths)[batch].chunk(parts)[part].clone() for point, whole in tensors.items()}

    def _run(self, order: PassOrder) -> list[RankTrace]:
        orders = []
        for rank in range(self.actor.workers.size):
            replica = self._place(rank)[0]
            own = replace(
                order,
                samples=self.batches[replica % len(self.batches)],
                keeps_states=replica < len(self.batches),
                given_values=self._own_part(order.given_values, rank),
                given_gradients=self._own_part(order.given_gradients, rank),
            )
            orders.append((trace_pass, (own,)))
        return on_workers(self.actor.workers).call_each(WorkerInterface.apply, orders).result()

    def trace(
        self,
        prefixes: tuple[str, ...] = ("",),
        values: Mapping[Point, Tensor] | None = None,
        gradients: Mapping[Point, Tensor] | None = None,
        backward: bool = True,
    ) -> Trace:
        """Of the modules whose names begin so. `values` and `gradients` of an earlier trace replace the model's."""
        loss = self.loss if backward else None
        order = PassOrder([], self.repeats, loss, self.position_stride, prefixes, False, values or {}, gradients or {})
        for _ in range(_MOST_OVERFLOWS):
            ranks = self._run(order)
            if not any(rank.result and rank.result.outcome == "overflow" for rank in ranks):
                break
        firsts = [next(one for r, one in enumerate(ranks) if self._place(r)[0] == b) for b in range(len(self.batches))]
        self.lengths = [first.length for first in firsts]
        starts = np.cumsum([0, *self.lengths[:-1]])
        replicas = torch.tensor([len(range(b, self.actor.dp, len(self.batches))) for b in range(len(self.batches))])
        record = Record(self._joined([r.values for r in ranks]), self._joined([r.gradients for r in ranks]))
        if backward:
            record.outputs = self._outputs(ranks)
            # Otherwise every weight would seem to be at fault.
            if all(gradient.isfinite().all() for gradient in record.gradients.values()):
                record.sketches = self._sketches(ranks)
        return Trace(
            record,
            [sample for batch in self.batches for sample in batch],
            [path + start for first, start in zip(firsts, starts, strict=True) for path in first.paths],
            (replicas * self.repeats).repeat_interleave(torch.tensor(self.lengths)),
            self.loss,
            ranks[0].loss_scale,
            self.position_stride,
            ranks[0].layer_outputs,
        )

    def _joined(self, by_rank: Sequence[Mapping[Point, Tensor]]) -> dict[Point, Tensor]:
        parts: dict[Point, dict[tuple[int, int], Tensor]] = {}
        for rank, tensors in enumerate(by_rank):
            for point, tensor in tensors.items():
                parts.setdefault(point, {})[self._place(rank)] = tensor
        return {point: torch.cat([own[place] for place in sorted(own)]) for point, own in parts.items()}

    def _sketches(self, ranks: Sequence[RankTrace]) -> dict[str, Tensor]:
        shapes = (self.actor.spec.adapters or self.actor.spec).model.tensor_shapes
        is_applied = all(rank.result.outcome == "applied" for rank in ranks if rank.result)
        distinct = {block: part for rank in ranks for block, part in rank.sketches.items()}
        found: dict[str, Tensor] = {}
        for (name, region), part in distinct.items():
            whole = found.setdefault(name, torch.zeros(shapes[name][0], part.shape[1]))
            whole[region[0].start : region[0].stop] += part
        # An update that was not finite has left Adam's moments as they were.
        return found if is_applied else {name: whole * torch.nan for name, whole in found.items()}

    def _outputs(self, ranks: Sequence[RankTrace]) -> dict[str, Tensor]:
        results = [rank.result for rank in ranks if rank.result]
        rows = [row for batch, one in zip(self.batches, results, strict=False) for row in one.outputs[: len(batch)]]
        return {name: torch.from_numpy(np.concatenate([row[name] for row in rows])) for name in rows[0]}
