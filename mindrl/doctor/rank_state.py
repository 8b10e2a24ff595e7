"""What the doctor reads from and writes to a rank's weights and optimizer. Each function runs on every rank."""

import zlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from checkpoint_convert.regions import Region
from mindrl.doctor.saved_weights import SavedWeights
from mindrl.doctor.sketches import sketch
from mindrl.roles import Role

if TYPE_CHECKING:
    from mindrl.cluster.worker import Worker

Block = tuple[str, Region]


def gradient_sketches(engine: Any, prefixes: tuple[str, ...]) -> dict[Block, Tensor]:
    """After an update without momentum, Adam's first moment is the gradient, summed over all ranks."""
    shapes = (engine.spec.adapters or engine.spec).model.tensor_shapes
    return {
        (name, region): sketch(block.cpu(), region, shapes[name])
        for name, region, block in engine.optimizer_blocks("exp_avg")
        if name.startswith(prefixes)
    }


def _all_state(engine: Any) -> Iterator[tuple[str, Region, Tensor]]:
    with engine.blocks("adapters" if engine.adapters else "base") as weights:
        yield from ((name, *block) for name, blocks in weights.items() for block in blocks)
    for kind in ("exp_avg", "exp_avg_sq", "master"):
        yield from ((f"{kind} of {name}", region, block) for name, region, block in engine.optimizer_blocks(kind))


def checksums(worker: "Worker", role: Role) -> dict[Block, int]:
    """Of all that training changes."""
    return {
        (name, region): zlib.crc32(block.to("cpu", copy=True).contiguous().view(torch.uint8).numpy().data)
        for name, region, block in _all_state(worker.engines[role])
    }


def stale_weights(worker: "Worker", role: Role) -> list[str]:
    """Those that are not what the optimizer has made of them, as after a failed all-gather."""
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
    """Fill some of the actor's tensors from those of another model."""
    source = weights.source()
    with worker.engines[Role.ACTOR].blocks("base") as own:
        for name in saved_names.keys() & own.keys():
            for region, view in own[name]:
                source.read_into(view, saved_names[name], region)
