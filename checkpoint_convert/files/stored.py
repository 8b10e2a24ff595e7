import math
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoint_convert.errors import CheckpointError


@dataclass(frozen=True)
class StoredTensor:
    """Where a tensor lies in a file."""

    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None

    @property
    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        count = math.prod(self.shape)
        if count and self.strides is not None:
            count = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return count * self.dtype.itemsize

    def load(self) -> Tensor:
        if not self.span:
            return torch.empty(self.shape, dtype=self.dtype)
        skip = self.offset % mmap.ALLOCATIONGRANULARITY
        with open(self.path, "rb") as file:
            # Copy-on-write: the source cannot be changed through the tensor.
            mapped = mmap.mmap(file.fileno(), skip + self.span, access=mmap.ACCESS_COPY, offset=self.offset - skip)
        mapped.madvise(mmap.MADV_SEQUENTIAL)
        flat = torch.frombuffer(mapped, dtype=self.dtype, offset=skip)
        return flat.view(self.shape) if self.strides is None else flat.as_strided(self.shape, self.strides)


class PlannedTensor(NamedTuple):
    """A tensor to write. `make` is called once, and its result is dropped before the next is made."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def damaged(path: Path, detail: object) -> CheckpointError:
    if not path.exists():
        return CheckpointError(f"{path} is missing")
    return CheckpointError(f"{path} is truncated or damaged ({detail}); copy or download it again")
