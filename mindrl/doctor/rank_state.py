"""What the doctor reads from and writes to a rank's weights and optimizer. Each function runs on every rank."""

import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from checkpoint_convert.files.stored import raw_bytes
from checkpoint_convert.regions import Region
from mindrl.doctor.saved_weights import SavedWeights
from mindrl.doctor.sketches import sketch
from mindrl.roles import Role

if TYPE_CHECKING:
    from mindrl.cluster.worker import Worker

# A rank's part of a tensor: the tensor's name in Hugging Face's checkpoint, and the rectangle of it.
Block = tuple[str, Region]


def gradient_sketches(engine: Any, prefixes: tuple[str, ...]) -> dict[Block, Tensor]:
    """A sketch of the gradient of each block that this rank updates, among tensors whose names begin with `prefixes`.

    It must follow an update without momentum, after which Adam's first moment is the all-reduced gradient.
    """
    shapes = (engine.spec.adapters or engine.spec).model.tensor_shapes
    return {
        (name, region): sketch(block.cpu(), region, shapes[name])
        for name, region, block in engine.optimizer_blocks("exp_avg")
        if name.startswith(prefixes)
    }


def _all_state(engine: Any) -> Iterator[tuple[str, Region, Tensor]]:
    with engine.blocks("adapters" if engine.adapters else "base") as weights:
        for name, blocks in weights.items():
            for region, block in blocks:
                yield name, region, block
    for kind in ("exp_avg", "exp_avg_sq", "master"):
        for name, region, block in engine.optimizer_blocks(kind):
            yield f"{kind} of {name}", region, block


def checksums(worker: "Worker", role: Role) -> dict[Block, int]:
    """The CRC-32 of each block of a role's weights and optimizer state on this rank. Under LoRA, of its adapters'."""
    return {
        (name, region): zlib.crc32(raw_bytes(block.to("cpu", copy=True)))
        for name, region, block in _all_state(worker.engines[role])
    }


def stale_weights(worker: "Worker", role: Role) -> list[str]:
    """The names of this rank's weights that differ from their master copies, as after a failed all-gather."""
    engine = worker.engines[role]
    with engine.blocks("adapters" if engine.adapters else "base") as weights:
        own = {(name, region): view for name, blocks in weights.items() for region, view in blocks}
        return [
            name
            for name, region, master in engine.optimizer_blocks("master")
            if not torch.equal(master.to(own[name, region].dtype).cpu(), own[name, region].cpu())
        ]


@torch.no_grad()
def load_renamed(worker: "Worker", weights: SavedWeights, saved_names: Mapping[str, str]) -> None:
    """Fill some of the actor's tensors from `weights`. `saved_names` maps the actor's names to the names there."""
    source = weights.source()
    with worker.engines[Role.ACTOR].blocks("base") as own:
        for name in saved_names.keys() & own.keys():
            for region, view in own[name]:
                source.read_into(view, saved_names[name], region)
