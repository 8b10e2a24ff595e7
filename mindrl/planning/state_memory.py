"""The bytes of weights, gradients and optimizer state on a rank, from the weight map that the rank itself uses."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from checkpoint_convert import Layout
from checkpoint_convert.dialect import Dialect
from checkpoint_convert.layout import Rank
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shards import Shard, stage_shards
from mindrl.config.freezing import is_frozen
from mindrl.config.schema import RoleConfig
from mindrl.planning.flops import parameter_count

_EMBEDDING, _HEAD = -1, -2


class State(NamedTuple):
    weights: int
    gradients: int = 0
    # fp32 copies of half-precision weights.
    masters: int = 0
    moments: int = 0

    @property
    def optimizer(self) -> int:
        return self.masters + self.moments


def resident(role: RoleConfig, state: State, working: bool, training: bool) -> Counter[str]:
    """The part of `state` that is on the device."""
    offload, swaps = role.offload, role.optimizer.swap_optimizer
    optimizer = state.optimizer
    if swaps or offload.optimizer:
        optimizer = (state.masters if swaps else state.optimizer) * training
    return Counter(
        weights=state.weights * (working or not offload.parameters),
        gradients=state.gradients * (training or not offload.gradients),
        optimizer=optimizer,
    )


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Sizes:
    """One model's tensors, by how they are cut."""

    def __init__(self, model: ModelConfig) -> None:
        self.model, self.shape = model, model.shape
        self._listed: dict[tuple[int, int], dict[int, list[Shard]]] = {}

    def _by_layer(self, layout: Layout) -> dict[int, list[Shard]]:
        """With one expert in each layer, which keeps the list short."""
        if (layout.tp, layout.etp) not in self._listed:
            one_each = Layout(layout.tp, ep=self.shape.experts.count if self.shape.experts else 1, etp=layout.etp)
            listed = self._listed[layout.tp, layout.etp] = defaultdict(list)
            for shard in stage_shards(self.model, one_each, Rank(), 0, Dialect()):
                outside = _EMBEDDING if shard.name.startswith("embedding.") else _HEAD
                listed[outside if shard.layer is None else shard.layer].append(shard)
        return self._listed[layout.tp, layout.etp]

    def _tensors(self, layout: Layout, parts: Iterable[int]) -> list[tuple[Shard, int]]:
        experts, listed = self.shape.experts.count // layout.ep if self.shape.experts else 0, self._by_layer(layout)
        return [(s, math.prod(s.shape) * (experts if s.weight.per_expert else 1)) for p in parts for s in listed[p]]

    def largest_layer(self, layout: Layout) -> int:
        """In elements. The embedding and the head count as layers."""
        kinds = {self.shape.has_experts(layer): layer for layer in range(self.shape.layers)}
        parts = (_EMBEDDING, _HEAD, *kinds.values())
        return max(sum(size for _, size in self._tensors(layout, [part])) for part in parts)

    def state(self, role: RoleConfig, devices: int, pipeline_rank: int, width: int, trained: bool) -> State:
        """Of the fullest rank of a pipeline stage. `width` is the bytes of a weight."""
        if trained and role.lora.is_on:
            frozen = self.state(role, devices, pipeline_rank, width, trained=False).weights
            # As if every matrix of a dense layer had an adapter.
            own = (
                (role.lora.rank or 16)
                * self.shape.layers
                // role.parallel.pp
                * (11 * self.shape.hidden_size + 3 * self.shape.ffn_size)
            )
            return State(frozen + 4 * own, 4 * own, 0, 8 * own)
        if role.backend == "fsdp2":
            share = -(-parameter_count(self.model) // devices)
            return State(4 * share, 4 * share, 0, 8 * share) if trained else State(share * width)
        layout = role.parallel.layout
        chunks = [
            self._chunk_state(role, devices, stage, width, trained)
            for stage in range(pipeline_rank, layout.stages, layout.pp)
        ]
        return State(*map(sum, zip(*chunks, strict=True)))

    def _chunk_state(self, role: RoleConfig, devices: int, stage: int, width: int, trained: bool) -> State:
        layout, is_last = role.parallel.layout, stage == role.parallel.layout.stages - 1
        parts = [*layout.stage_layers(self.shape.layers, stage), *[_HEAD] * is_last]
        parts += [_EMBEDDING] * (stage == 0 or (is_last and self.shape.tied))
        dense_ranks, expert_ranks = (devices // layout.pp // cut for cut in (layout.tp, layout.ep * layout.etp))
        sharded = role.optimizer.distributed and dense_ranks > 1
        weights, buckets = 0, defaultdict[str, int](int)
        for shard, size in self._tensors(layout, parts):
            if shard.weight.always_fp32 or not trained or (role.freeze and is_frozen(shard, role.freeze)):
                weights += size * (4 if shard.weight.always_fp32 else width)
                continue
            shared = self.shape.tied and layout.pp > 1 and shard.name.startswith("embedding.")
            # Megatron aligns each tensor of a sharded buffer, and gives a tied embedding its own bucket.
            buckets["experts" if shard.weight.per_expert else "tied" if shared else "dense"] += _round_up(
                size, 64 if sharded else 1
            )
        elements = own = 0
        for name, size in buckets.items():
            ranks = (expert_ranks if name == "experts" else dense_ranks) if sharded else 1
            size = _round_up(size, math.lcm(ranks, 128) if sharded else 1)
            elements, own = elements + size, own + size // ranks
        return State(weights + elements * width, 4 * elements, 4 * own * (width < 4), 8 * own)
