"""A rank's weights and optimizer state as the parts of a checkpoint, and loading them from one of any layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint_convert.flat_slices import flat_blocks
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.run_files import indexed_source
from checkpoint_convert.formats.run_index import KINDS, Kind, has_index, kinds_of, read_index
from checkpoint_convert.layout import Layout
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.shards import Shard
from checkpoint_convert.source import Source
from checkpoint_convert.weights import EMBEDDING
from mindrl.protocol.checkpoints import SavedRole, StatePart
from mindrl.protocol.specs import EngineSpec


class HeldState(NamedTuple):
    """A part of a rank's state, with the way to its tensors."""

    part: StatePart
    # The part's tensor of a kind, where it lies now: on the device, or offloaded on the host.
    tensor: Callable[[Kind], Tensor]
    # A view for each of the part's blocks, given a contiguous tensor of the part's shape.
    views: Callable[[Tensor], list[Tensor]]


def dtype_name(dtype: torch.dtype) -> str:
    """Such as `bfloat16`."""
    return str(dtype).removeprefix("torch.")


def held_slice(shard: Shard, span: range, dtype: str, trained: bool, tensor: Callable[[Kind], Tensor]) -> HeldState:
    """The elements `span` of one of Megatron's tensors, flattened."""
    blocks = flat_blocks(shard, span)
    is_copy = shard.name == "output_layer.weight" and shard.weight.parts[0].name == EMBEDDING
    part = StatePart(tuple((block.name, block.region) for block in blocks), dtype, trained, is_copy)
    return HeldState(part, tensor, lambda flat: [block.view(flat) for block in blocks])


def _open_version_1(saved: SavedRole, spec: EngineSpec, model: ModelConfig, kind: Kind) -> Source:
    """In format version 1, each kind of optimizer state is a checkpoint of its own, as are the master weights."""
    saved_dtype = saved.model.fields.get("dtype") or saved.model.fields["torch_dtype"]
    optimizer = saved.iteration.parent / "optimizer"
    if kind != "weights":
        iteration = optimizer / kind / saved.iteration.name
    elif spec.trains_weights and saved_dtype != "float32":
        iteration = optimizer / "master" / saved.iteration.name
    else:
        iteration = saved.iteration
    layout: Layout | None = None
    if saved.partial and spec.role_config.backend == "megatron":
        layout = spec.role_config.parallel.layout
    return open_checkpoint(iteration, model, node_layout=layout, partial=saved.partial)


@torch.no_grad()
def load_state(held: Sequence[HeldState], saved: SavedRole, spec: EngineSpec, on_progress: Callable[[], None]) -> None:
    """Fill a rank's parts from a checkpoint. A role that trains gets the master weights, and any other the model's."""
    model = spec.adapters.model if spec.adapters else saved.model
    if has_index(saved.iteration):
        index = read_index(saved.iteration)
        open_state = partial(indexed_source, saved.iteration, index, model, rounded=not spec.trainable)
    else:
        open_state = partial(_open_version_1, saved, spec, model)
    for kind in KINDS if spec.trainable else ("weights",):
        source = open_state(kind)
        for one in held:
            if kind not in kinds_of(one.part.trained):
                continue
            tensor = one.tensor(kind)
            # Put together on the host, for one copy to the device. The vocabulary's padding stays zero.
            values = torch.zeros(tensor.shape, dtype=tensor.dtype)
            for (name, region), view in zip(one.part.blocks, one.views(values), strict=True):
                source.read_into(view, name, region)
            tensor.copy_(values)
            on_progress()
