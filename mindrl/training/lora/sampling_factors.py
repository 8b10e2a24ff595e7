"""A layer's LoRA factors as a decoding pass wants them. Building them takes more launches than the layer has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class SamplingFactors:
    def __init__(self, build: Callable[[], tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        self.build, self.dtype = build, dtype
        self.in_use = False
        self.tensors: list[Tensor] = []

    @torch.no_grad()
    def refresh(self) -> None:
        """In place, since a graph holds their addresses."""
        built = self.build()
        self.tensors = self.tensors or [factor.new_empty(factor.shape, dtype=self.dtype) for factor in built]
        for tensor, factor in zip(self.tensors, built, strict=True):
            tensor.copy_(factor)


@contextmanager
def in_use(layers: Sequence[SamplingFactors]) -> Iterator[None]:
    """The adapters must not change meanwhile."""
    for factors in layers:
        factors.refresh()
        factors.in_use = True
    try:
        yield
    finally:
        for factors in layers:
            factors.in_use = False
