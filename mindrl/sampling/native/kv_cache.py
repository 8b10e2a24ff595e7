"""The tensors of the paged KV cache."""

import numpy as np
from torch import Tensor

from mindrl.models.stream import LayerCache
from mindrl.sampling.native.pages import Copy
from patches import Device

_GROWTH = 1.5


class KVCache:
    """A layer's tensors are made by the first pass that writes to them, which knows their shapes."""

    def __init__(self, device: Device, capacity: int) -> None:
        """`capacity` counts the scratch page too."""
        self.device, self.capacity, self.page_size = device, capacity, device.page_size
        self.layers: dict[int, LayerCache] = {}
        self.release()

    def release(self) -> None:
        self.layers.clear()
        self.pages = 1 if self.device.grows_memory else self.capacity

    def _allocate(self, like: Tensor) -> Tensor:
        shape = self.pages, self.page_size, *like.shape[-2:]
        # A vendor's kernel may multiply a page's unused slots by zero, so they must be finite.
        return like.new_empty(shape) if self.device.grows_memory else like.new_zeros(shape)

    def layer(self, number: int, key: Tensor, value: Tensor) -> LayerCache:
        if number not in self.layers:
            self.layers[number] = self._allocate(key), self._allocate(value)
        return self.layers[number]

    def reserve(self, pages: int) -> None:
        if pages <= self.pages:
            return
        self.pages = min(max(pages, int(_GROWTH * self.pages)), self.capacity)
        for number, (keys, values) in self.layers.items():
            larger = self._allocate(keys), self._allocate(values)
            larger[0][: len(keys)], larger[1][: len(values)] = keys, values
            self.layers[number] = larger

    def gather(self, cache: LayerCache, slots: Tensor) -> tuple[Tensor, Tensor]:
        """[slots, key heads, size]"""
        keys, values = cache
        return keys.flatten(0, 1).index_select(0, slots), values.flatten(0, 1).index_select(0, slots)

    def copy_slots(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """In every layer. All are read before any is written."""
        if len(sources):
            source_slots, target_slots = (self.device.upload(slots.astype(np.int32)) for slots in (sources, targets))
            for cache in self.layers.values():
                self.device.write_cache(*self.gather(cache, source_slots), *cache, target_slots)

    def copy_pages(self, copies: list[Copy]) -> None:
        if copies:
            sources, targets, counts = np.array(copies).T[..., None]
            offsets = np.arange(self.page_size)
            is_used = offsets < counts
            self.copy_slots(*((pages * self.page_size + offsets)[is_used] for pages in (sources, targets)))

    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for cache in self.layers.values() for tensor in cache]
