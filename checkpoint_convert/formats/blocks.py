"""Our own format for ranks that hold no Megatron tensors: each writes its rectangles of Hugging Face tensors."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from checkpoint_convert.destination import flush_to_disk
from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.safetensors import read_safetensors, write_safetensors
from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region
from checkpoint_convert.source import Piece, Source

# A tensor's key is its name, then `@` and its first row. The file's name holds the format's version.
BLOCKS_FILE = "blocks_v1.safetensors"


def block_folder_name(rank: int) -> str:
    """The name of a rank's folder within `iter_N`."""
    return f"rank_{rank:05d}"


def has_blocks(iteration: Path) -> bool:
    """Whether an `iter_N` folder is in this format, of any version."""
    return any(iteration.glob("rank_*/blocks_v*"))


def write_blocks(folder: Path, blocks: Iterable[tuple[str, Region, Tensor, torch.dtype]]) -> None:
    """Write a rank's file into `folder`, with checksums, and flush it to disk.

    Each block is a Hugging Face tensor's name, a region of whole rows, the values there, and the dtype to store.
    """
    planned = {}
    for name, region, view, dtype in blocks:
        first_row = region[0].start if region else 0
        copy_to_host = partial(view.to, "cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        planned[f"{name}@{first_row}"] = PlannedTensor(tuple(view.shape), dtype, copy_to_host)
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / BLOCKS_FILE, planned, with_checksums=True)
    flush_to_disk(folder)


def read_blocks(iteration: Path, model: ModelConfig) -> Source:
    """Index the ranks' files that this machine has in an `iter_N` folder."""
    source = Source(iteration, model, "blocks of Hugging Face tensors")
    for path in sorted(iteration.glob("rank_*/blocks_v*")):
        if path.name != BLOCKS_FILE:
            raise CheckpointError(f"{path} is of a newer format; upgrade mindrl")
        for key, tensor in read_safetensors(path).items():
            match = re.fullmatch(r"(.*)@(\d+)", key)
            shape = model.tensor_shapes.get(match[1]) if match else None
            if shape is None and ".lora_" in key:
                raise CheckpointError(
                    f"{iteration.parent} holds LoRA adapters, not a whole model. Its run's hf/ has them merged in; "
                    "to train or evaluate from this checkpoint, give it as run.resume"
                )
            if not match or shape is None or tensor.shape[1:] != shape[1:]:
                raise CheckpointError(f"{path}: {key} does not fit the model")
            starts = (int(match[2]), *[0] * len(tensor.shape))
            region = tuple(range(start, start + size) for start, size in zip(starts, tensor.shape, strict=False))
            source.add(match[1], Piece(region, tensor.dtype, tensor.load, tensor.verify))
    return source
