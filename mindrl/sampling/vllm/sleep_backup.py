"""Host copies of the tensors that vLLM's sleep discards and nothing writes again.

vLLM frees two memory pools, and restores only the model's named buffers. But whatever was allocated while the model or
the KV cache was built is in those pools: vllm-ascend's table of expert ids and its rope caches, or the constants of an
attention backend. They are found here by their addresses, so none has to be known by name.
"""

import gc
import importlib
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

# By vLLM's platform. On CPU there are no pools.
_ALLOCATORS = {
    "cuda": ("vllm.device_allocator.cumem", "CuMemAllocator"),
    "xpu": ("vllm.device_allocator.xpumem", "XpuMemAllocator"),
    "npu": ("vllm_ascend.device_allocator.camem", "CaMemAllocator"),
}


def _storages(objects: Iterable[Any]) -> dict[tuple[int, int], UntypedStorage]:
    """The storages of the tensors among `objects`, by address and size."""
    found = {}
    for one in objects:
        # By type, since `isinstance` would wake lazy modules and dead weak proxies.
        if type(one) is Tensor or issubclass(type(one), torch.nn.Parameter):
            with suppress(RuntimeError, ValueError):  # it has no memory, as those that torch.compile leaves behind
                storage = one.untyped_storage()
                found[storage.data_ptr(), storage.nbytes()] = storage
    return found


def _all_objects() -> list[Any]:
    gc.unfreeze()  # vLLM has frozen the heap, which hides it
    objects = gc.get_objects()
    gc.freeze()
    return objects


class SleepBackup:
    """Finds those tensors, by pool. Make it once the engine has started, after which its pools get no more."""

    def __init__(self, runner: Any, platform: str) -> None:
        self.storages: dict[str, list[UntypedStorage]] = {}
        self.copies: dict[str, list[UntypedStorage]] = {}
        if platform not in _ALLOCATORS:
            return
        module, name = _ALLOCATORS[platform]
        allocations = getattr(importlib.import_module(module), name).get_instance().pointer_to_data
        starts = sorted(allocations)
        model = runner.get_model()
        # The reload writes the parameters, vLLM restores the buffers, and the cache starts empty.
        handled = _storages([*model.parameters(), *model.buffers(), *tree_leaves(runner.kv_caches)])
        for (address, length), storage in _storages(_all_objects()).items():
            index = bisect_right(starts, address) - 1
            if index < 0 or (address, length) in handled:
                continue
            allocation = allocations[starts[index]]
            _, size, start, _ = allocation.handle
            if address < start + size:
                self.storages.setdefault(allocation.tag, []).append(storage)

    def save(self, pool: str) -> None:
        """Before sleep: copy to the host what would be lost of a pool, `weights` or `kv_cache`."""
        self.copies[pool] = [UntypedStorage(one.nbytes()).copy_(one) for one in self.storages.get(pool, [])]

    def restore(self, pool: str) -> None:
        """After waking a pool: copy back what was saved. It does so in place, since graphs hold the addresses."""
        for storage, copy in zip(self.storages.get(pool, []), self.copies.pop(pool, []), strict=False):
            storage.copy_(copy)
