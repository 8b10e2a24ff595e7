"""Checkpoints of any size, written without holding them in memory."""

import json
import math
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.formats.hf import write_hf
from checkpoint_convert.model_config import parse_model_config

# Tensors of one size are windows of one noise. Equal ones would send most tokens to the same experts.
_OFFSETS = 2**16


@cache
def _noise(size: int, mean: float, dtype: torch.dtype) -> torch.Tensor:
    return (torch.randn(size + _OFFSETS) * 0.02 + mean).to(dtype)


def _tensor(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    size, offset = math.prod(shape), zlib.crc32(name.encode()) % _OFFSETS
    return _noise(size, float(len(shape) == 1), dtype)[offset : offset + size].view(shape)


def write_llama(folder: Path, dtype: torch.dtype, **fields: int) -> int:
    return write_model(folder, {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **fields}, dtype)


def write_model(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> int:
    """Returns the size of the weights in bytes."""
    shapes = parse_model_config(config).tensor_shapes
    tensors = {
        name: PlannedTensor(shape, dtype, partial(_tensor, name, shape, dtype)) for name, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_hf(folder, tensors)
    return sum(tensor.size for tensor in tensors.values())
