"""What other code may ask of a device."""

import inspect
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from patches.operators import reference
from patches.operators.kernel import SWITCH_OF, Kernel, Switches

Lack = Literal["average", "uneven_all_gather", "float64"]
P = ParamSpec("P")
R = TypeVar("R")


class Device:
    """As written here, an accelerator that torch drives through `torch.<name>`, with no kernels of its own."""

    name: str
    backend: str
    default_dtype = "bfloat16"
    # The Ray resource that stands for one device, if Ray counts them.
    ray_resource: str | None = None
    visible_devices_variable: str | None = None
    # Names the network interface on which the collective backend sets itself up.
    interface_variable: str | None = None
    deterministic_environment: Mapping[str, str] = MappingProxyType({})
    # What its collectives cannot do.
    lacks: frozenset[Lack] = frozenset()
    # Whether collectives can run beside computation.
    can_overlap = True
    # Whether `linear` is faster than torch's own, which Megatron's layers would otherwise use.
    has_own_linear = False
    # Decoding passes that are queued before the host waits to see which sequences have ended.
    passes_per_wait = 8
    # The class of `api` that records a graph, if it has one.
    graph_class: str | None = None

    def __init__(self, switches: Switches | None = None, deterministic: bool = False) -> None:
        self.switches, self.deterministic = switches or Switches(), deterministic
        self.notices: list[str] = []
        self.can_capture = self.graph_class is not None
        self.on_notice: Callable[[str], None] | None = logging.getLogger("patches").warning

        self.rms_norm = self._operator(reference.rms_norm)
        self.swiglu = self._operator(reference.swiglu)
        self.rotate = self._operator(reference.rotate)
        self.tree_attention = self._operator(reference.tree_attention)
        self.grouped_matmul = self._operator(reference.grouped_matmul)
        self.permute = self._operator(reference.permute)
        self.unpermute = self._operator(reference.unpermute)
        self.softmax_statistics = self._operator(reference.softmax_statistics)
        self.logit_gradients = self._operator(reference.logit_gradients)
        self.gather_matmul = self._operator(reference.gather_matmul)
        self.matmul_scatter = self._operator(reference.matmul_scatter)
        self._wide_linear = self._operator(reference.wide_linear)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.switches, self.deterministic)

    @property
    def api(self) -> Any:
        """The device's counterpart of `torch.cuda`: streams, memory and random numbers."""
        return getattr(torch, self.name)

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.name, self.api.current_device())

    def count(self) -> int:
        """Devices that this process can see."""
        return self.api.device_count() if self.api.is_available() else 0

    def describe(self, index: int) -> str:
        properties = self.api.get_device_properties(index)
        return f"{properties.name}, {properties.total_memory / 1e9:.0f} GB"

    def select(self, index: int) -> None:
        """Make this process use the visible device `index`. Comes before any other use of the device."""
        if self.deterministic:
            os.environ.update(self.deterministic_environment)
            torch.use_deterministic_algorithms(True)
        self.api.set_device(index)

    def backend_for(self, asked: str | None) -> str:
        """`nccl` stands for the device's own backend, also in a list such as `cpu:gloo,cuda:nccl`."""
        named = (asked or "nccl").replace("cuda:", f"{self.name}:").replace("nccl", self.backend)
        return ",".join(dict.fromkeys(named.split(",")))

    def memory(self) -> int:
        """The bytes that this process holds on the device."""
        return self.api.memory_allocated()

    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""
        return self.api.max_memory_allocated()

    @property
    def profiler(self) -> Any:
        """A module like `torch.profiler`."""
        return torch.profiler

    @contextmanager
    def profile(self, folder: Path) -> Iterator[None]:
        """Write a trace of the block into `folder`."""
        kinds = [getattr(self.profiler.ProfilerActivity, kind) for kind in dict.fromkeys(["CPU", self.name.upper()])]
        write = self.profiler.tensorboard_trace_handler(str(folder))
        with self.profiler.profile(activities=kinds, on_trace_ready=write):
            yield

    def capture(self, function: Callable[[], R]) -> Callable[[], R]:
        """Record the function's work. The function returned repeats it, on what its tensors hold by then."""
        graph = getattr(self.api, self.graph_class or "")()
        with self.api.graph(graph, capture_error_mode="thread_local"):
            result = function()

        def replay() -> R:
            graph.replay()
            return result

        return replay

    def gemm_rate(self, dtype: torch.dtype, least_seconds: float = 0.003) -> float:
        """Operations a second in a square product, the smallest that takes so long."""

        def seconds(matrix: Tensor) -> float:
            self.api.synchronize()
            start = time.perf_counter()
            self.linear(matrix, matrix)
            self.api.synchronize()
            return time.perf_counter() - start

        for size in (2**power for power in range(7, 14)):
            matrix = torch.linspace(-1, 1, size * size, device=self.torch_device).view(size, size).to(dtype)
            if (best := min(seconds(matrix) for _ in range(3))) > least_seconds:
                break
        return 2 * size**3 / best

    def all_kernels(self) -> Mapping[str, Kernel]:
        """By the name of the operator in `reference`."""
        return {}

    @cached_property
    def kernels(self) -> dict[str, Kernel]:
        """Those that are switched on."""
        return {name: kernel for name, kernel in self.all_kernels().items() if getattr(self.switches, SWITCH_OF[name])}

    def _operator(self, portable: Callable[P, R]) -> Callable[P, R]:
        def run(*args: P.args, **kwargs: P.kwargs) -> R:
            arguments = inspect.signature(portable).bind(*args, **kwargs).args if kwargs else args
            kernel, first = self.kernels.get(portable.__name__), arguments[0]
            # No kernel takes an empty tensor, and there is no time to lose on one.
            if kernel and isinstance(first, Tensor) and first.numel():
                if not (need := kernel.obstacle(*arguments)):
                    return kernel.run(*arguments)
                self.say_once(f"{kernel.name} needs {need}, so the portable operator is used")
            return portable(*args, **kwargs)

        return run

    def say_once(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
            if self.on_notice:
                self.on_notice(notice)

    def choose_gemm(self, choice: str, hidden_size: int, dtype: torch.dtype) -> str:
        """Settle which matrix multiplication `linear` uses, and return its name."""
        return "default"

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`inputs @ weight.T`, outside autograd."""
        return F.linear(inputs, weight)

    def packed_linear(self, weight: Tensor, wide: bool = False) -> Callable[[Tensor], Tensor] | None:
        """`linear` by a copy of `weight` that is faster for few rows, or None. `wide` is for fp32 inputs."""
        return None

    def wide_linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`linear` of two matrices with an fp32 result, whatever their types."""
        if weight.dtype == torch.float32 or "wide_linear" not in self.kernels:
            return self.linear(inputs.float(), weight.float())
        return self._wide_linear(inputs, weight)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, outside autograd. `total` and `left` are fp32."""
        if right.dtype == torch.float32:
            total.addmm_(left, right)
        else:
            total.add_(self.wide_linear(left, right.T))
