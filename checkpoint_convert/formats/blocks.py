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
    return f"rank_{rank:05d}"


def has_blocks(iteration: Path) -> bool:
    return any(iteration.glob("rank_*/blocks_v*"))


def write_blocks(folder: Path, blocks: Iterable[tuple[str, Region, Tensor, torch.dtype]]) -> None:
    """Blocks are runs of whole rows."""
    planned = {
        f"{name}@{region[0].start if region else 0}": PlannedTensor(
            tuple(view.shape), dtype, partial(view.to, "cpu", dtype, copy=True, memory_format=torch.contiguous_format)
        )
        for name, region, view, dtype in blocks
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_safetensors(folder / BLOCKS_FILE, planned, with_checksums=True)
    flush_to_disk(folder)


def read_blocks(iteration: Path, model: ModelConfig) -> Source:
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
