"""What the rest of mindrl may ask of a device. The operators here are portable references."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from patches.segment_tree import SegmentTree


class DeviceError(Exception):
    """The device that was asked for cannot be used."""


class Device:
    name: str
    backend: str
    default_dtype: str
    # The Ray resource that stands for one device, if Ray counts them.
    ray_resource: str | None = None
    visible_devices_variable: str | None = None
    # Whether `linear` is faster than torch's own, which Megatron's layers would otherwise use.
    has_own_linear = False

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    def count(self) -> int:
        """Devices that this process can see."""
        return 1

    def select(self, index: int) -> None:
        """Make this process use the visible device `index`."""

    def choose_gemm(self, choice: str, hidden_size: int, dtype: torch.dtype) -> str:
        """Settle which matrix multiplication `linear` uses, and return its name."""
        return "default"

    def memory(self) -> int:
        """The bytes that this process holds on the device."""
        return torch.accelerator.memory_allocated()

    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""
        return torch.accelerator.max_memory_allocated()

    def linear(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """`inputs @ weight.T`, outside autograd."""
        return F.linear(inputs, weight)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total += left @ right`, outside autograd."""
        if total.dtype == left.dtype:
            total.addmm_(left, right)
        else:
            total.add_(left @ right)

    def grouped_matmul(self, inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Consecutive runs of `counts` rows, each times its own matrix of `weights` [groups, in, out]."""
        aligned = all(size * inputs.element_size() % 16 == 0 for size in weights.shape[1:])
        if aligned and len(inputs) and self._has_grouped_kernel(inputs.dtype):
            return torch._grouped_mm(inputs, weights, counts.cumsum(0).to(inputs.device, torch.int32))
        # torch's grouped kernel needs rows of whole 16-byte words. Otherwise pad the runs, for one batched product.
        counts = counts.to(inputs.device)
        group = torch.repeat_interleave(counts, output_size=len(inputs))
        place = torch.arange(len(inputs), device=inputs.device) - (counts.cumsum(0) - counts)[group]
        padded = inputs.new_zeros(len(weights), int(counts.max()), inputs.shape[1]).index_put((group, place), inputs)
        return torch.bmm(padded, weights)[group, place]

    def _has_grouped_kernel(self, dtype: torch.dtype) -> bool:
        return False

    def tree_attention(self, query: Tensor, key: Tensor, value: Tensor, tree: SegmentTree, scale: float) -> Tensor:
        """Attention over [tokens, heads, size] tensors: each segment sees its ancestors and, causally, itself."""
        repeats = query.shape[1] // key.shape[1]
        queries = query.split([segment.stop - segment.start for segment in tree.segments])
        # One gather for all segments, so that the backward pass is one scatter.
        index, sizes = torch.cat([path for _, path in tree.paths]), [len(path) for _, path in tree.paths]
        keys, values = (tensor[index].repeat_interleave(repeats, 1).split(sizes) for tensor in (key, value))
        outputs = []
        for tensors in zip(queries, keys, values, strict=True):
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in tensors)
            output = F.scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2]), scale=scale)
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)
