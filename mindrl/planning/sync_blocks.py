"""The blocks of Hugging Face tensors that each rank offers or wants in a weight sync, from its layout alone.

In a run the ranks report their own. These predict them for `mindrl plan`, and the tests hold the two equal.
"""

import re
from dataclasses import replace
from functools import cache

from checkpoint_convert.dialect import Dialect
from checkpoint_convert.layout import Rank
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region, full, share
from checkpoint_convert.shards import Shard, stage_shards
from checkpoint_convert.weights import Weight
from mindrl.config.schema import Parallel, RoleConfig, Rollout
from mindrl.planning.sync_routes import BlockList

_LAYER = re.compile(r"model\.layers\.(\d+)\.")
_EXPERT = re.compile(r"\.experts\.(\d+)\.")
# With any of these options, SGLang's ranks do not hold equal runs of the experts, in order.
_MOVE_SGLANGS_EXPERTS = (
    "enable_eplb",
    "ep_num_redundant_experts",
    "init_expert_location",
    "elastic_ep_backend",
    "moe_dp_size",
    "dwdp_size",
    "kt_weight_path",
)


def expert_of(name: str) -> int | None:
    """The number of the routed expert that a tensor belongs to, if it belongs to one."""
    match = _EXPERT.search(name)
    return int(match[1]) if match else None


class WholeTensors:
    """Selects the tensors of a rank of vLLM or SGLang, whose loaders take whole ones and cut them for TP themselves."""

    def __init__(self, model: ModelConfig) -> None:
        self.shape = model.shape
        # In the model's order, the tensors of each layer, or the one outside the layers, by their expert or None.
        self.layers: dict[int | str, dict[int | None, list[tuple[str, Region]]]] = {}
        regions = {shape: full(shape) for shape in set(model.tensor_shapes.values())}
        for name, shape in model.tensor_shapes.items():
            layer = int(match[1]) if (match := _LAYER.match(name)) else name
            self.layers.setdefault(layer, {}).setdefault(expert_of(name), []).append((name, regions[shape]))

    def of_rank(self, layers: range | None = None, ep_rank: int = 0, ep: int = 1) -> BlockList:
        """The tensors of `layers`, or of all, without the experts of other EP ranks.

        Those outside the layers are always among them: some of vLLM's models have an embedding on every stage.
        """
        experts = share(range(self.shape.experts.count), ep_rank, ep) if self.shape.experts and ep > 1 else None
        blocks: list[tuple[str, Region]] = []
        for layer, by_expert in self.layers.items():
            if layers is None or isinstance(layer, str) or layer in layers:
                for expert in by_expert if experts is None else (None, *experts):
                    blocks += by_expert.get(expert, ())
        return blocks


def sglang_expert_share(rollout: Rollout, rank: int) -> tuple[int, int]:
    """The EP rank of a rank of a launched SGLang, and the EP size: (0, 1) if it may hold any expert."""
    parallel = rollout.parallel
    if any(option in rollout.engine_options for option in _MOVE_SGLANGS_EXPERTS):
        return 0, 1
    return rank % parallel.tp // (parallel.tp // parallel.ep), parallel.ep


def _vllm_layers(layers: int, stage: int, stages: int) -> range:
    """As vLLM's `get_pp_indices`: the layers left over go to the stages before the last, from the back."""
    counts = [layers // stages] * stages
    for extra in range(layers % stages):
        counts[-2 - extra] += 1
    return range(sum(counts[:stage]), sum(counts[: stage + 1]))


def engine_blocks(model: ModelConfig, rollout: Rollout, devices: int) -> list[BlockList]:
    """What each rank of vLLM or SGLang wants."""
    tp, pp, ep = rollout.parallel.tp, rollout.parallel.pp, rollout.parallel.ep
    of_rank = cache(WholeTensors(model).of_rank)
    if rollout.urls:
        return [of_rank(), *[[]] * (devices - 1)]
    if rollout.engine == "sglang":
        return [of_rank(None, *sglang_expert_share(rollout, rank)) for rank in range(devices)]
    blocks = []
    for rank in range(devices):
        replica, stage, tp_rank = rank // (tp * pp), rank // tp % pp, rank % tp
        blocks.append(of_rank(_vllm_layers(model.shape.layers, stage, pp), (replica * tp + tp_rank) % ep, ep))
    return blocks


def _for_experts(name: str, weight: Weight, experts: range) -> list[str]:
    """The names that a tensor of expert 0 has for each of `experts`."""
    pattern = next(part.name for part in weight.parts if name.endswith(part.name.format(expert=0)))
    prefix = name.removesuffix(pattern.format(expert=0))
    return [prefix + pattern.format(expert=expert) for expert in experts]


def _megatron_blocks(model: ModelConfig, parallel: Parallel, devices: int) -> list[BlockList]:
    layout = parallel.layout
    experts = range(model.shape.experts.count if model.shape.experts else 1)
    # Expert 0 stands for all, since walking the weight map for each takes seconds in a large model.
    one_each = replace(layout, ep=len(experts))

    @cache
    def with_expert_zero(rank: Rank) -> list[Shard]:
        return [one for chunk in range(layout.vpp) for one in stage_shards(model, one_each, rank, chunk, Dialect())]

    @cache
    def of_rank(rank: Rank) -> BlockList:
        own = share(experts, rank.ep, layout.ep)
        blocks = []
        for shard in with_expert_zero(Rank(rank.tp, rank.pp)):
            for block in shard.blocks:
                names = _for_experts(block.name, shard.weight, own) if shard.weight.per_expert else [block.name]
                blocks += [(name, block.region) for name in names]
        return blocks

    places = (divmod(rank, devices // layout.pp) for rank in range(devices))
    return [of_rank(Rank(index % layout.tp, stage, index // layout.etp % layout.ep)) for stage, index in places]


def _fsdp_shard(rows: range, index: int, count: int) -> range:
    """As `torch.chunk`: the last shards may be short, or empty."""
    size = -(-len(rows) // count)
    return rows[index * size : (index + 1) * size]


def _fsdp_blocks(model: ModelConfig, ep: int, devices: int) -> list[BlockList]:
    """FSDP2 cuts the first axis of each parameter, which in stacked experts counts the experts."""
    holder_of_expert: dict[int | None, int] = {}
    if model.shape.experts:
        for rank in range(devices):
            of_ep_rank = share(range(model.shape.experts.count), rank % ep, ep)
            holder_of_expert.update(dict.fromkeys(_fsdp_shard(of_ep_rank, rank // ep, devices // ep), rank))
    blocks: list[list[tuple[str, Region]]] = [[] for _ in range(devices)]
    for name, shape in model.tensor_shapes.items():
        whole = full(shape)
        if (expert := expert_of(name)) in holder_of_expert:
            blocks[holder_of_expert[expert]].append((name, whole))
            continue
        is_buffer = name in model.fp32_tensors or not shape
        for rank, own in enumerate(blocks):
            if is_buffer:
                own.append((name, whole))
            elif rows := _fsdp_shard(whole[0], rank, devices):
                own.append((name, (rows, *whole[1:])))
    return list(blocks)


def trainer_blocks(model: ModelConfig, config: RoleConfig, devices: int) -> list[BlockList]:
    """What each rank of a role on Megatron or FSDP2 holds: the actor's offers, or a native sampler's wants."""
    if config.backend == "fsdp2":
        return _fsdp_blocks(model, config.parallel.ep, devices)
    return _megatron_blocks(model, config.parallel, devices)
