"""Arguments for each operator: small and awkward to find faults, or of a real layer's size to be timed."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from patches.operators.angles import Angles
from patches.operators.segment_tree import SegmentTree


class Cases:
    """Each method is named after its operator."""

    def __init__(self, device: torch.device, dtype: torch.dtype, large: bool, group: dist.ProcessGroup | None) -> None:
        self.device, self.dtype, self.group = device, dtype, group
        self.random = np.random.default_rng(dist.get_rank(group) if group else 0)
        on_cpu = device.type == "cpu"
        self.tokens, self.width, self.heads = (
            (37, 264, 6) if not large else (512, 512, 8) if on_cpu else (4096, 4096, 32)
        )

    def _tensor(self, array: np.ndarray, dtype: torch.dtype | None = None) -> Tensor:
        return torch.from_numpy(array).to(self.device, dtype)

    def _normal(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._tensor(self.random.standard_normal(shape, dtype=np.float32), dtype or self.dtype)

    def _weights(self, *shape: int) -> Tensor:
        return self._normal(*shape) * self.width**-0.5

    def rms_norm(self) -> list[Any]:
        # Small enough for a wrong epsilon to show.
        return [self._normal(self.tokens, 1, self.width) * 0.1, self._normal(self.width), 1e-2]

    def swiglu(self) -> list[Any]:
        return [self._normal(self.tokens, 1, 2 * self.width)]

    def rotate(self) -> list[Any]:
        angles = Angles(self._normal(self.tokens, 64, dtype=torch.float32) * 3, 1.25, self.dtype)
        return [self._normal(self.tokens, self.heads, 128), angles]

    def tree_attention(self) -> list[Any]:
        """A prompt with two responses, of which one branches again; and then a sequence on its own."""
        cuts = [round(self.tokens * share) for share in (0, 0.3, 0.5, 0.6, 0.61, 0.8, 1)]
        stops = np.repeat([cuts[index] for index in (5, 2, 5, 4, 5, 6)], np.diff(cuts))
        tensors = [self._normal(self.tokens, heads, 128) for heads in (self.heads, 2, 2)]
        return [*tensors, SegmentTree(stops, self.device), 0.11]

    def grouped_matmul(self) -> list[Any]:
        counts = self.random.multinomial(self.tokens, [0.2, 0, 0.1, 0.3, 0.1, 0.2, 0.1, 0])
        return [self._normal(self.tokens, self.width), self._weights(8, self.width, 256), torch.from_numpy(counts)]

    def permute(self) -> list[Any]:
        experts = self.random.random((self.tokens, 16)).argsort()[:, :3].copy()
        return [self._normal(self.tokens, self.width), self._tensor(experts)]

    def unpermute(self) -> list[Any]:
        places = self.random.permutation(3 * self.tokens).reshape(-1, 3)
        return [self._normal(3 * self.tokens, self.width), self._tensor(places)]

    def wide_linear(self) -> list[Any]:
        return [self._normal(self.tokens, self.width), self._weights(self.width + 5, self.width)]

    def softmax_statistics(self) -> list[Any]:
        return [self._normal(self.tokens, 4 * self.width - 3, dtype=torch.float32) * 3, 1.25]

    def logit_gradients(self) -> list[Any]:
        logits, scale = self.softmax_statistics()
        peak = logits.amax(1) * scale
        by_row = self._normal(2, self.tokens, dtype=torch.float32)
        return [logits, scale, peak, (logits * scale).logsumexp(1) - peak, *by_row]

    def gather_matmul(self) -> list[Any]:
        """The right matrix is transposed, as in a forward pass."""
        return [self._normal(self.tokens, self.width), self._weights(self.width, self.width).T, self.group]

    def matmul_scatter(self) -> list[Any]:
        assert self.group
        rows = self.tokens * self.group.size()
        return [self._normal(rows, self.width), self._weights(self.width, self.width), self.group]
