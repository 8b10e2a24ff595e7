"""Reads `mp_rank_*` checkpoints."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from checkpoint_convert import mtp
from checkpoint_convert.dialect import Dialect
from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.stored import StoredTensor
from checkpoint_convert.formats.leftovers import refuse_unexpected
from checkpoint_convert.formats.mp_rank_detection import EMBEDDING, OUTPUT_LAYER, detect_dialect, detect_layout
from checkpoint_convert.formats.mp_rank_files import RankFile, find, rank_folders, read_rank_file
from checkpoint_convert.formats.mp_rank_writer import rank_folder_name
from checkpoint_convert.layout import Layout, Rank
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shards import Block, Shard, stage_shards
from checkpoint_convert.source import Piece, Source
from checkpoint_convert.weights import Split


def _view(tensor: StoredTensor, shard: Shard, block: Block) -> Tensor:
    return shard.view(tensor.load(), block)


def _fits(tensor: StoredTensor, shard: Shard) -> bool:
    if shard.weight.split is not Split.VOCAB:
        return tensor.shape == shard.shape
    # MindSpeed's converter does not pad the vocabulary, so its last shard may be short.
    tokens = sum(len(block.region[0]) for block in shard.blocks)
    return tensor.shape in (shard.shape, (tokens, *shard.shape[1:]))


def _copies_the_embedding(shard: Shard, model: ModelConfig, chunk: int) -> bool:
    return chunk > 0 and (shard.name == EMBEDDING or (shard.name == OUTPUT_LAYER and model.shape.tied))


def _index_shard(source: Source, shard: Shard, tensor: StoredTensor) -> None:
    for block in shard.blocks:
        source.add(block.name, Piece(block.region, tensor.dtype, partial(_view, tensor, shard, block), tensor.verify))
        if block.name not in source.model.tensor_shapes:  # of an MTP layer
            source.carried[block.name] = block.whole_shape


def _index_rank(source: Source, file: RankFile, layout: Layout, rank: Rank, dialect: Dialect) -> list[str]:
    """Add a file's tensors to the source, and return the names left over."""
    if len(file.chunks) != layout.vpp:
        raise CheckpointError(f"{file.path} holds {len(file.chunks)} virtual stages, but other files hold {layout.vpp}")
    left_over: list[str] = []
    for chunk, state_dict in enumerate(file.chunks):
        stored = dict(state_dict)  # a copy, from which each tensor is taken as it finds its place
        for shard in stage_shards(source.model, layout, rank, chunk, dialect):
            tensor = stored.pop(shard.name, None)
            if tensor is None and _copies_the_embedding(shard, source.model, chunk) and dialect.dualpipe:
                continue  # that rank holds the embedding itself, and MindSpeed's trainer saves it once
            if tensor is None:
                raise CheckpointError(f"{file.path} lacks the tensor {shard.name}")
            if not _fits(tensor, shard):
                raise CheckpointError(
                    f"{file.path}: {shard.name} has the shape {tensor.shape}, but config.json implies {shard.shape}"
                )
            _index_shard(source, shard, tensor)
        # A copy of the embedding under a tied head, or the layer that MindSpeed keeps unused beside a scalar head.
        if source.model.shape.tied or source.model.shape.scalar_head:
            stored.pop(OUTPUT_LAYER, None)
        stored.pop(EMBEDDING, None)  # beside an MTP layer that is left out
        left_over += stored
    return left_over


def _share_with_mtp_layers(source: Source, count: int) -> None:
    """Give each of `count` MTP layers the model's embedding and head, which Hugging Face stores again there."""
    for index in range(count):
        for own, shared in mtp.SHARED_TENSORS.items():
            name = mtp.hf_prefix(source.model.shape, index) + own
            if name not in source and shared in source:
                source.carry(name, source.shape(shared), source.pieces(shared))


def read_mp_rank(
    folder: Path,
    model: ModelConfig,
    drop: Sequence[str],
    node_layout: Layout | None,
    etp: int | None,
    recipe_layout: Layout | None,
) -> Source:
    """Index the `mp_rank_*` files in an `iter_N` folder, detecting their layout. See `open_checkpoint` for the rest."""
    files = {path.name: read_rank_file(path, model.shape.latent is not None) for path in rank_folders(folder)}
    if not files:
        raise CheckpointError(f"{folder} holds neither mp_rank_* folders nor a .metadata file")
    listed = list(files.values())
    notes: list[str] = []
    if etp is not None and find(listed, "experts.weight2"):
        listed[0].arguments = {"expert_tensor_parallel_size": etp}

    layout = detect_layout(listed, model.shape, node_layout, recipe_layout, notes)
    dialect = detect_dialect(listed, model, layout.tp)
    source = Source(folder, model, f"mp_rank files, {layout}" + (", DualPipeV" if dialect.dualpipe else ""))
    source.notes += notes

    # --moe-tp-extend-ep numbers the folders differently. Take the naming that explains more of them.
    usual = {rank_folder_name(layout, rank): rank for rank in layout.ranks()}
    extended = {rank_folder_name(layout, rank, tp_extends_ep=True): rank for rank in layout.ranks()}
    could_extend = layout.etp == 1 and layout.ep % layout.tp == 0
    ranks = extended if could_extend and len(files.keys() - extended) < len(files.keys() - usual) else usual
    if strays := sorted(files.keys() - ranks):
        raise CheckpointError(f"{folder / strays[0]} does not belong to a checkpoint with {layout}")
    if not node_layout and (missing := sorted(ranks.keys() - files)):
        raise CheckpointError(f"{folder / missing[0]} is missing from a checkpoint with {layout}")
    left_over = []
    for name, file in files.items():
        left_over += _index_rank(source, file, layout, ranks[name], dialect)
    refuse_unexpected(source, left_over, drop)
    _share_with_mtp_layers(source, dialect.mtp_layers)
    return source
