import resource
import sys
import time
from collections.abc import Callable

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from patches.cpu_attention import merged_tree_attention
from patches.device import Device, DeviceError
from patches.segment_tree import SegmentTree


def _onednn_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    # Private to torch, and without autograd.
    return torch.ops.mkldnn._linear_pointwise(inputs.detach(), weight.detach(), None, "none", [], "")


def _onednn_works() -> bool:
    left, right = torch.arange(12.0).view(3, 4), torch.arange(20.0).view(4, 5)
    try:
        return torch.equal(_onednn_linear(left, right.T), left @ right)
    except (AttributeError, RuntimeError):
        return False


def _onednn_is_faster(hidden_size: int) -> bool:
    size = min(hidden_size, 1024)
    inputs, weight = torch.ones(128, size), torch.ones(2 * size, size)
    best: dict[Callable[..., Tensor], float] = dict.fromkeys((_onednn_linear, F.linear), float("inf"))
    for _ in range(5):
        for linear in best:
            start = time.perf_counter()
            linear(inputs, weight)
            best[linear] = min(best[linear], time.perf_counter() - start)
    # A clear margin, so that noise does not change the choice from run to run.
    return best[_onednn_linear] < 0.8 * best[F.linear]


class CpuDevice(Device):
    name = "cpu"
    backend = "gloo"
    default_dtype = "float32"

    def choose_gemm(self, choice: str, hidden_size: int, dtype: torch.dtype) -> str:
        usable = dtype == torch.float32 and _onednn_works()
        if choice == "onednn" and not usable:
            raise DeviceError("cluster.cpu_gemm=onednn needs float32 and a torch built with oneDNN; use auto")
        self.has_own_linear = choice == "onednn" or (choice == "auto" and usable and _onednn_is_faster(hidden_size))
        return "onednn" if self.has_own_linear else "default"

    def memory(self) -> int:
        return psutil.Process().memory_info().rss

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def _use_onednn(self, inputs: Tensor, weight: Tensor) -> bool:
        # With other strides oneDNN falls back to a reference loop, a thousand times slower.
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        return self.has_own_linear and dense and inputs.dtype == torch.float32 and inputs.numel() > 0

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _onednn_linear(inputs, weight) if self._use_onednn(inputs, weight) else F.linear(inputs, weight)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        # For a short inner dimension, the temporary costs more than the faster product saves.
        if len(right) >= 64 and self._use_onednn(left, right.T):
            total.add_(_onednn_linear(left, right.T))
        else:
            super().add_product(total, left, right)

    def _has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        return True

    def tree_attention(self, query: Tensor, key: Tensor, value: Tensor, tree: SegmentTree, scale: float) -> Tensor:
        return merged_tree_attention(query, key, value, tree, scale)
