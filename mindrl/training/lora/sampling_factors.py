"""A layer's LoRA factors as a decoding pass wants them. Building them takes more launches than the layer has."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor


class SamplingFactors:
    """A cache of one layer's (down, up) factors, as `build()` gives them, in the model's dtype."""

    def __init__(self, build: Callable[[], tuple[Tensor, Tensor]], dtype: torch.dtype) -> None:
        self.build, self.dtype = build, dtype
        self.in_use = False
        self.tensors: list[Tensor] = []

    @torch.no_grad()
    def refresh(self) -> None:
        """Build the factors again into `tensors`. It does so in place, since a CUDA graph holds their addresses."""
        built = self.build()
        if not self.tensors:
            self.tensors = [factor.new_empty(factor.shape, dtype=self.dtype) for factor in built]
        for tensor, factor in zip(self.tensors, built, strict=True):
            tensor.copy_(factor)


@contextmanager
def in_use(layers: Sequence[SamplingFactors]) -> Iterator[None]:
    """Refresh the layers' cached factors, and have them used during the block, in which adapters must not change."""
    for factors in layers:
        factors.refresh()
        factors.in_use = True
    try:
        yield
    finally:
        for factors in layers:
            factors.in_use = False
