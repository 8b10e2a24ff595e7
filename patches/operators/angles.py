from functools import cached_property

import torch
from torch import Tensor


class Angles:
    """How far each pair of a head turns, as fp32 [tokens, size / 2]. Each form of its tables is computed once."""

    def __init__(self, radians: Tensor, amplitude: float, dtype: torch.dtype) -> None:
        self.radians, self.amplitude, self.dtype = radians, amplitude, dtype

    @cached_property
    def pairs(self) -> tuple[Tensor, Tensor]:
        """Cosine and sine of each pair, times the amplitude, in fp32."""
        return self.radians.cos() * self.amplitude, self.radians.sin() * self.amplitude

    @cached_property
    def signed(self) -> tuple[Tensor, Tensor]:
        """[tokens, 1, size], with the sine negated in its first half."""
        cos, sin = (table[:, None] for table in self.pairs)
        return torch.cat([cos, cos], -1).to(self.dtype), torch.cat([-sin, sin], -1).to(self.dtype)

    @cached_property
    def unit(self) -> tuple[Tensor, Tensor]:
        """[tokens, 1, 1, size], without the amplitude."""
        radians = torch.cat([self.radians, self.radians], -1)[:, None, None]
        return radians.cos().to(self.dtype), radians.sin().to(self.dtype)

    @cached_property
    def doubled(self) -> tuple[Tensor, Tensor]:
        """[tokens, 1, 1, size], with the amplitude."""
        cos, sin = (torch.cat([table, table], -1)[:, None, None].to(self.dtype) for table in self.pairs)
        return cos, sin
