"""Checkpoints of any size, written without holding them in memory."""

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.formats.hf import write_hf
from checkpoint_convert.model_config import parse_model_config


@cache
def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return (torch.randn(shape) * 0.02 + (len(shape) == 1)).to(dtype)


def write_llama(folder: Path, dtype: torch.dtype, **fields: int) -> int:
    return write_model(folder, {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **fields}, dtype)


def write_model(folder: Path, config: dict[str, Any], dtype: torch.dtype) -> int:
    """Returns the size of the weights in bytes."""
    shapes = parse_model_config(config).tensor_shapes
    tensors = {name: PlannedTensor(shape, dtype, partial(_noise, shape, dtype)) for name, shape in shapes.items()}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_hf(folder, tensors)
    return sum(tensor.size for tensor in tensors.values())
