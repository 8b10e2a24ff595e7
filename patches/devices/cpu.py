import platform
import time
from collections.abc import Callable
from functools import cached_property

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from patches.devices.device import Device
from patches.devices.host_api import HOST_API
from patches.errors import DeviceError
from patches.operators.cpu_attention import merged_tree_attention
from patches.operators.kernel import Kernel
from patches.operators.torch_kernels import grouped_mm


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
    interface_variable = "GLOO_SOCKET_IFNAME"
    lacks = frozenset({"average", "uneven_all_gather"})
    can_overlap = False
    api = HOST_API
    torch_device = torch.device("cpu")

    def describe(self, index: int) -> str:
        memory = psutil.virtual_memory().total / 1e9
        return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GB"

    def select(self, index: int) -> None:
        """There is one device, and it always repeats."""

    def all_kernels(self) -> dict[str, Kernel]:
        attention = Kernel("attention merged by log-sum-exp", merged_tree_attention, lambda *arguments: ())
        return {"tree_attention": attention, "grouped_matmul": grouped_mm(None)}

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        """Whatever the switches say: the portable attention would take quadratic memory here."""
        return self.all_kernels()

    def choose_gemm(self, choice: str, hidden_size: int, dtype: torch.dtype) -> str:
        usable = dtype == torch.float32 and _onednn_works()
        if choice == "onednn" and not usable:
            raise DeviceError("cluster.cpu_gemm=onednn needs float32 and a torch built with oneDNN; use auto")
        self.has_own_linear = choice == "onednn" or (choice == "auto" and usable and _onednn_is_faster(hidden_size))
        return "onednn" if self.has_own_linear else "default"

    def _use_onednn(self, inputs: Tensor, weight: Tensor) -> bool:
        # With other strides oneDNN falls back to a reference loop, a thousand times slower.
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        return self.has_own_linear and dense and inputs.dtype == torch.float32 and inputs.numel() > 0

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _onednn_linear(inputs, weight) if self._use_onednn(inputs, weight) else F.linear(inputs, weight)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        # For a short inner dimension, the temporary costs more than the faster product saves.
        if len(right) >= 64 and right.dtype == torch.float32 and self._use_onednn(left, right.T):
            total.add_(_onednn_linear(left, right.T))
        else:
            super().add_product(total, left, right)
