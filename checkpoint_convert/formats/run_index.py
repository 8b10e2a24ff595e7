"""The index of a run's checkpoint, format version 2: which rank's files hold which blocks of which tensor.

With it, a reader opens only the files that it needs. This module needs no torch.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.model_config import read_json
from checkpoint_convert.regions import Region, area, overlap

RUN_FORMAT_VERSION = 2
# In `iter_N`, beside the weights' files.
INDEX_FILE = "index.json"
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}

# A trained tensor's `weights` are its fp32 master weights. Only a trained tensor has Adam's moments.
Kind = Literal["weights", "exp_avg", "exp_avg_sq"]
KINDS: tuple[Kind, ...] = ("weights", "exp_avg", "exp_avg_sq")


def kinds_of(trained: bool) -> tuple[Kind, ...]:
    """The kinds of state that a checkpoint stores of a tensor."""
    return KINDS if trained else ("weights",)


def stored_dtype(dtype: str, trained: bool) -> str:
    """The type in which a checkpoint stores every kind of state of a tensor that has `dtype` in the model."""
    return "float32" if trained else dtype


def rank_file(iteration: str, kind: Kind, rank: int) -> PurePosixPath:
    """A rank's file of one kind, relative to the folder that holds the folder named `iteration`."""
    folder = iteration if kind == "weights" else f"optimizer/{kind}"
    return PurePosixPath(folder, f"rank_{rank:05d}.safetensors")


def block_key(name: str, region: Region) -> str:
    """A block's name in its file: the tensor's, then `@` and the index of the block's first element."""
    return f"{name}@{','.join(str(span.start) for span in region)}"


class IndexedTensor(NamedTuple):
    """A Hugging Face tensor's type in the model, and its blocks, each after the rank that wrote it."""

    dtype: str
    trained: bool
    blocks: list[tuple[int, Region]]


@dataclass
class RunIndex:
    """The content of `INDEX_FILE`."""

    tensors: dict[str, IndexedTensor]

    def writers(self, kind: Kind) -> set[int]:
        """The ranks that have a file of this kind."""
        having = (tensor for tensor in self.tensors.values() if kind in kinds_of(tensor.trained))
        return {rank for tensor in having for rank, _ in tensor.blocks}

    def writers_of(self, blocks: Iterable[tuple[str, Region]], kind: Kind) -> set[int]:
        """The ranks whose files of this kind hold any part of `blocks`."""
        found = set()
        for name, wanted in blocks:
            tensor = self.tensors.get(name)
            if tensor and kind in kinds_of(tensor.trained):
                found |= {rank for rank, region in tensor.blocks if area(overlap(region, wanted))}
        return found

    def files(self, iteration: str) -> list[PurePosixPath]:
        """Every rank's files, as `rank_file` names them."""
        return [rank_file(iteration, kind, rank) for kind in KINDS for rank in sorted(self.writers(kind))]

    def as_json(self) -> str:
        """The text of `INDEX_FILE`. A region is a [start, stop] for each dimension."""
        tensors = {}
        for name, tensor in self.tensors.items():
            blocks = [[rank, [[span.start, span.stop] for span in region]] for rank, region in tensor.blocks]
            tensors[name] = {"dtype": tensor.dtype, "trained": tensor.trained, "blocks": blocks}
        return json.dumps({"version": RUN_FORMAT_VERSION, "tensors": tensors}, separators=(",", ":"))


def has_index(iteration: Path) -> bool:
    """Whether an `iter_N` folder is in this format, even if it has lost its index."""
    return (iteration / INDEX_FILE).exists() or any(iteration.glob("rank_*.safetensors"))


def read_index(iteration: Path) -> RunIndex:
    """The index in an `iter_N` folder. Raises `CheckpointError` if it is missing, damaged or of a newer format."""
    path = iteration / INDEX_FILE
    content = read_json(path)
    version = content.get("version", RUN_FORMAT_VERSION)
    if version != RUN_FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}; this release reads {RUN_FORMAT_VERSION}: upgrade mindrl"
        )
    tensors = {}
    try:
        for name, entry in content["tensors"].items():
            if entry["dtype"] not in DTYPE_BYTES:
                raise ValueError(f"{name} has the type {entry['dtype']!r}")
            blocks = [(int(rank), tuple(range(a, b) for a, b in spans)) for rank, spans in entry["blocks"]]
            tensors[name] = IndexedTensor(entry["dtype"], bool(entry["trained"]), blocks)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error!r}") from None
    return RunIndex(tensors)
