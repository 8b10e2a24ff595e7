"""The safetensors format. Its library writes only from a dict that is wholly in memory."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from checkpoint_convert.errors import CheckpointError
from checkpoint_convert.files.stored import PlannedTensor, StoredTensor, damaged, raw_bytes
from checkpoint_convert.files.streaming import create_streaming

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LARGEST_HEADER = 100_000_000  # the format's own limit


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        size = path.stat().st_size
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            if length > min(size, _LARGEST_HEADER):
                raise damaged(path, "it does not start with a safetensors header")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        tensors = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise CheckpointError(f"{path}: {name} has the type {entry['dtype']}; only floating point is supported")
            start, stop = entry["data_offsets"]
            tensor = StoredTensor(path, 8 + length + start, _DTYPES[entry["dtype"]], tuple(entry["shape"]))
            if start < 0 or tensor.span != stop - start or tensor.offset + tensor.span > size:
                raise damaged(path, f"{name} does not fit in it")
            tensors[name] = tensor
        return tensors
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, error) from None


def write_safetensors(path: Path, tensors: Mapping[str, PlannedTensor]) -> None:
    # Wider types first, so that every tensor is aligned: the format allows no gaps.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in order:
        tensor = tensors[name]
        header[name] = {
            "dtype": _CODES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": [offset, offset + tensor.size],
        }
        offset += tensor.size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with create_streaming(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.write(raw_bytes(tensors[name].make()))
