"""Which rank writes which part of a role's state. It needs no tensors."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from checkpoint_convert.formats.run_index import IndexedTensor, RunIndex
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import area
from mindrl.errors import RunError
from mindrl.protocol.checkpoints import StatePart

# State that several ranks hold is split among them in pieces of about this fraction of a rank's mean share.
# Smaller pieces would hardly even out the writing, and each is one more file for all those ranks to open on resuming.
_PIECE_OF_A_SHARE = 0.1


@dataclass
class CheckpointPlan:
    """What every checkpoint of a role holds, for as long as its layout stays."""

    # For each rank: the parts that it writes, by their places in its list of parts; and their bytes.
    own_parts: list[list[int]]
    own_bytes: list[int]
    index: RunIndex


def _owners(held: Sequence[Sequence[StatePart]]) -> dict[StatePart, int]:
    """The rank that writes each distinct part."""
    holders: dict[StatePart, list[int]] = defaultdict(list)
    for rank, parts in enumerate(held):
        for part in parts:
            if part.blocks and not part.is_copy:
                holders[part].append(rank)
    sizes = {part: part.stored_bytes for part in holders}
    by_holders: dict[tuple[int, ...], list[StatePart]] = defaultdict(list)
    for part, ranks in holders.items():
        by_holders[tuple(ranks)].append(part)

    piece_bytes = _PIECE_OF_A_SHARE * sum(sizes.values()) / len(held)
    loads = [0] * len(held)
    owners = {}
    # First what has few holders, so that what has many can fill the gaps.
    for group in sorted(by_holders, key=len):
        parts = sorted(by_holders[group], key=sizes.__getitem__, reverse=True)
        writer_count = math.ceil(sum(sizes[part] for part in parts) / piece_bytes)
        writers = sorted(group, key=loads.__getitem__)[:writer_count]
        for part in parts:
            owners[part] = min(writers, key=loads.__getitem__)
            loads[owners[part]] += sizes[part]
    return owners


def plan_checkpoint(model: ModelConfig, held: Sequence[Sequence[StatePart]]) -> CheckpointPlan:
    """Give every element of `model` one writer among the ranks that hold it. `held` has each rank's parts."""
    owners = _owners(held)
    plan = CheckpointPlan([[] for _ in held], [0] * len(held), RunIndex({}))
    tensors = plan.index.tensors
    for rank, parts in enumerate(held):
        for number, part in enumerate(parts):
            if owners.get(part) != rank:
                continue
            plan.own_parts[rank].append(number)
            plan.own_bytes[rank] += part.stored_bytes
            for name, region in part.blocks:
                tensors.setdefault(name, IndexedTensor(part.dtype, part.trained, [])).blocks.append((rank, region))
    for name, shape in model.tensor_shapes.items():
        blocks = tensors[name].blocks if name in tensors else []
        if sum(area(region) for _, region in blocks) != math.prod(shape):
            raise RunError(f"no checkpoint can be saved: the ranks do not hold {name} exactly once")
    return plan
