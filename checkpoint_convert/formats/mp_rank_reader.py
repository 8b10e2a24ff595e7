"""Reads `mp_rank_*` checkpoints. The layout is worked out from the folders' names and their tensors."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from checkpoint_convert.dialect import Dialect
from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.stored import StoredTensor
from checkpoint_convert.files.torch_file import read_torch_file
from checkpoint_convert.formats.leftovers import refuse_unexpected
from checkpoint_convert.formats.megatron_folder import standard_name
from checkpoint_convert.formats.mp_rank_writer import RANK_FILE, rank_folder_name, recorded_layout
from checkpoint_convert.layout import Layout, Rank
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shape import ModelShape
from checkpoint_convert.shards import Block, Shard, stage_shards
from checkpoint_convert.source import Piece, Source

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.*)")
_VOCAB_TENSORS = ("embedding.word_embeddings.weight", "output_layer.weight")
StateDict = dict[str, StoredTensor]


@dataclass
class _RankFile:
    path: Path
    fields: tuple[int, ...]
    chunks: list[StateDict]
    arguments: dict[str, Any]


def _standardize(state: Any, path: Path, latent: bool) -> StateDict:
    """Standard names, and layers numbered without the gaps that no-op layers leave."""
    if not isinstance(state, dict) or "language_model" in state:
        raise CheckpointError(f"{path} does not hold a Megatron-Core model; legacy models are not supported")
    tensors = {standard_name(name, latent): item for name, item in state.items() if isinstance(item, StoredTensor)}
    layers = sorted({int(match[1]) for name in tensors if (match := _LAYER.match(name))})
    return {
        _LAYER.sub(lambda match: f"decoder.layers.{layers.index(int(match[1]))}.{match[2]}", name): tensor
        for name, tensor in tensors.items()
    }


def _read_rank_file(folder: Path, latent: bool) -> _RankFile:
    path = folder / RANK_FILE
    content = read_torch_file(path)
    if not isinstance(content, dict) or not ({"model", "model0"} & content.keys()):
        raise CheckpointError(f"{path} has no entry 'model' or 'model0'")
    version = content.get("checkpoint_version", 3.0)
    if not isinstance(version, int | float) or version < 2:
        raise CheckpointError(f"{path} has checkpoint_version {version}; QKV rows have another order before 2.0")
    keys = ["model"] if "model" in content else [key for i in range(len(content)) if (key := f"model{i}") in content]
    arguments = getattr(content.get("args"), "state", None)
    return _RankFile(
        path,
        tuple(map(int, folder.name.split("_")[2:])),
        [_standardize(content[key], path, latent) for key in keys],
        arguments if isinstance(arguments, dict) else {},
    )


def _find(files: Iterable[_RankFile], *suffixes: str) -> StoredTensor | None:
    found = (tensor for f in files for chunk in f.chunks for name, tensor in chunk.items() if name.endswith(suffixes))
    return next(found, None)


def stores_scalar_head(folder: Path) -> bool:
    """Going by the last rank's file, which holds the end of the model."""
    last = max(folder.glob("mp_rank_*"), default=None)
    return last is not None and _find([_read_rank_file(last, False)], "rm_head.weight") is not None


def _detect_tp(files: list[_RankFile], shape: ModelShape) -> int:
    projection = _find(files, "self_attention.linear_proj.weight")
    width = shape.heads * (shape.latent.value_size if shape.latent else shape.head_size)
    if projection is None or len(projection.shape) != 2 or width % projection.shape[1]:
        raise CheckpointError(
            f"{files[0].path}: self_attention.linear_proj.weight is absent or does not fit config.json"
        )
    return width // projection.shape[1]


def _detect_experts(files: list[_RankFile], shape: ModelShape, tp: int) -> tuple[int, int]:
    """(ep, etp)"""
    experts = shape.experts
    if experts and (single := _find(files, "local_experts.0.linear_fc2.weight")):
        names = (name for file in files for chunk in file.chunks for name in chunk)
        held = 1 + max(int(match[1]) for name in names if (match := re.search(r"local_experts\.(\d+)", name)))
        return max(experts.count // held, 1), max(experts.ffn_size // single.shape[-1], 1)
    if not experts or not (grouped := _find(files, "experts.weight2")):
        return 1, 1
    # A grouped tensor shows only ep * etp. Stored arguments or the folders' names settle the rest.
    shards, arguments = max(experts.count * experts.ffn_size // grouped.shape[0], 1), files[0].arguments
    if arguments.get("moe_tp_extend_ep"):
        return shards, 1
    if isinstance(etp := arguments.get("expert_tensor_parallel_size"), int) and etp > 0:
        return max(shards // etp, 1), etp
    if tp > 1 and "moe_tp_extend_ep" not in arguments:
        raise CheckpointError(
            f"{files[0].path} has grouped experts and tp={tp}, and does not record whether TP cuts each expert; "
            "pass `mindrl convert --source-etp 1` if it was made with --moe-tp-extend-ep, "
            f"or else --source-etp {tp}"
        )
    return max(shards // tp, 1), tp


def _detect_dialect(files: list[_RankFile], shape: ModelShape, tp: int) -> Dialect:
    dialect = Dialect(grouped_experts=_find(files, "experts.weight1") is not None)
    if head := _find(files, "rm_head.weight"):
        dialect = replace(dialect, split_scalar_head=head.shape[-1] != shape.hidden_size)
    if vocab := _find(files, *_VOCAB_TENSORS):
        if vocab.shape[0] * tp < shape.vocab_size:
            raise CheckpointError(
                f"{vocab.path} holds {vocab.shape[0] * tp} tokens, but vocab_size is {shape.vocab_size}"
            )
        dialect = replace(dialect, vocab_multiple=vocab.shape[0])
    if shape.latent and (down := _find(files, "linear_kv_down_proj.weight")):
        return replace(dialect, split_down_projections=down.shape[0] < shape.latent.kv_rank + shape.latent.rope_size)
    if shape.latent:
        return replace(dialect, latent_names="mindspeed-split" if _find(files, "linear_v.weight") else "mindspeed")
    return dialect


def _layer_count(chunk: StateDict) -> int:
    return len({match[1] for name in chunk if (match := _LAYER.match(name))})


def _detect_layout(files: list[_RankFile], shape: ModelShape, node_layout: Layout | None) -> Layout:
    first, vpp = files[0], len(files[0].chunks)
    if (recorded := recorded_layout(first.arguments)) and sum(recorded.layer_counts(shape.layers)) == shape.layers:
        return recorded
    # Two fields are TP_PP or TP_EP. Only without PP does one file hold both ends of the model.
    if len(first.fields) == 1 or (_find([first], _VOCAB_TENSORS[0]) and _find([first], "final_layernorm.weight")):
        stages = [first]
    else:
        by_stage = {file.fields[1]: file for file in files}
        stages = [by_stage[stage] for stage in sorted(by_stage)]
    counts = tuple(_layer_count(stage.chunks[chunk]) for chunk in range(vpp) for stage in stages)
    if sum(counts) == shape.layers:
        tp = _detect_tp(files, shape)
        return Layout(tp, len(stages), *_detect_experts(files, shape, tp), vpp, counts)
    if node_layout and len(stages) < node_layout.pp:
        return node_layout
    raise CheckpointError(
        f"{first.path.parents[1]} holds {sum(counts)} layers in {len(stages)} pipeline stages, but config.json "
        f"has {shape.layers}; is a stage's mp_rank folder missing?"
    )


def _view(tensor: StoredTensor, shard: Shard, block: Block) -> Tensor:
    return shard.view(tensor.load(), block)


def _index_rank(source: Source, file: _RankFile, layout: Layout, rank: Rank, dialect: Dialect) -> list[str]:
    """Add a file's tensors to the source, and return the names left over."""
    if len(file.chunks) != layout.vpp:
        raise CheckpointError(f"{file.path} holds {len(file.chunks)} virtual stages, but other files hold {layout.vpp}")
    left_over: list[str] = []
    for chunk, stored in enumerate(map(dict, file.chunks)):
        for shard in stage_shards(source.model, layout, rank, chunk, dialect):
            tensor = stored.pop(shard.name, None)
            if tensor is None:
                raise CheckpointError(f"{file.path} lacks the tensor {shard.name}")
            if tensor.shape != shard.shape:
                raise CheckpointError(
                    f"{file.path}: {shard.name} has the shape {tensor.shape}, but config.json implies {shard.shape}"
                )
            for block in shard.blocks:
                source.add(block.name, Piece(block.region, tensor.dtype, partial(_view, tensor, shard, block)))
        # Copies of the embedding: under a tied head, and beside a prediction layer.
        if source.model.shape.tied or source.model.shape.scalar_head:
            stored.pop(_VOCAB_TENSORS[1], None)
        stored.pop(_VOCAB_TENSORS[0], None)
        left_over += stored
    return left_over


def read_mp_rank(
    folder: Path, model: ModelConfig, drop: Sequence[str], node_layout: Layout | None, etp: int | None
) -> Source:
    shape = model.shape
    folders = sorted(path for path in folder.iterdir() if re.fullmatch(r"mp_rank(_\d+){1,3}", path.name))
    if not folders:
        raise CheckpointError(f"{folder} holds neither mp_rank_* folders nor a .metadata file")
    files = {path.name: _read_rank_file(path, shape.latent is not None) for path in folders}
    listed = list(files.values())
    if etp is not None:
        listed[0].arguments = {"expert_tensor_parallel_size": etp}

    layout = _detect_layout(listed, shape, node_layout)
    dialect = _detect_dialect(listed, shape, layout.tp)
    source = Source(folder, model, f"mp_rank files, {layout}")

    usual = {rank_folder_name(layout, rank): rank for rank in layout.ranks()}
    extended = {rank_folder_name(layout, rank, tp_extends_ep=True): rank for rank in layout.ranks()}
    could_extend = layout.etp == 1 and layout.ep % layout.tp == 0
    ranks = extended if could_extend and len(files.keys() - extended) < len(files.keys() - usual) else usual
    if strays := sorted(files.keys() - ranks):
        raise CheckpointError(f"{folder / strays[0]} does not belong to a checkpoint with {layout}")
    if not node_layout and (missing := sorted(ranks.keys() - files)):
        raise CheckpointError(f"{folder / missing[0]} is missing from a checkpoint with {layout}")
    left_over = [name for key, file in files.items() for name in _index_rank(source, file, layout, ranks[key], dialect)]
    refuse_unexpected(source, left_over, drop)
    return source
