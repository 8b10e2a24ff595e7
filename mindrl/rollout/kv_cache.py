"""Stored keys and values, and the pass that stores a prompt's.

What all prompts begin with is stored once, the rest of a prompt once for its group, and a response in a slot of its
own, which passes to the next sequence without a copy.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from mindrl.data.packing import common_length, pack
from mindrl.models.config import GPTConfig
from mindrl.models.stream import TreeStream, length_multiple

# Reading a shorter one apart costs more calls than it saves.
_SHORTEST_PREFIX = 64


class KVStore:
    """For each layer, keys and values as [slots, heads, length, size]."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self.slots = self.length = self.readable = 0

    def reserve(self, slots: int, length: int) -> None:
        """Copies what is stored, if it has to grow."""
        more_slots, more_length = max(slots - self.slots, 0), max(length - self.length, 0)
        self.slots, self.length = self.slots + more_slots, self.length + more_length
        for stored in self.layers.values() if more_slots or more_length else ():
            stored[:] = [F.pad(part, (0, 0, 0, more_length, 0, 0, 0, more_slots)) for part in stored]

    def open_up(self, length: int) -> None:
        """An unused place is still multiplied by its zero weight, so it is cleared before it is first read."""
        if length > self.readable:
            start, self.readable = self.readable, min(max(length, 2 * self.readable, 64), self.length)
            for part in (part for stored in self.layers.values() for part in stored):
                part[:, :, start : self.readable] = 0

    def write(self, layer: int, slots: Tensor, offsets: Tensor, parts: Sequence[Tensor]) -> None:
        if layer not in self.layers:
            self.layers[layer] = [new.new_empty(self.slots, new.shape[1], self.length, new.shape[2]) for new in parts]
            for stored in self.layers[layer]:
                stored[:, :, : self.readable] = 0
        for stored, new in zip(self.layers[layer], parts, strict=True):
            stored[slots, :, offsets] = new


class KVCache:
    def __init__(self) -> None:
        self.prefix, self.prompts, self.responses = KVStore(), KVStore(), KVStore()
        self.prefix_ids = np.zeros(0, np.int32)

    def choose_prefix(self, prompts: Sequence[np.ndarray]) -> None:
        """While nothing is stored. The next prefill stores it."""
        length = min(common_length(prompts[0][:-1], prompt[:-1]) for prompt in prompts)
        is_worth_it = len(prompts) > 1 and length >= _SHORTEST_PREFIX
        self.prefix, self.prefix_ids = KVStore(), prompts[0][: length * is_worth_it]

    def shared_length(self, prompt: np.ndarray) -> int:
        return common_length(self.prefix_ids, prompt[:-1])


class _Writing(NamedTuple):
    store: KVStore
    tokens: Tensor
    slots: Tensor
    offsets: Tensor


class PrefillStream(TreeStream):
    fills_cache = True

    def __init__(self, config: GPTConfig, cache: KVCache, prompts: Sequence[np.ndarray], slots: Sequence[int]) -> None:
        packed = pack(prompts, length_multiple(config, context_parallel=False))
        super().__init__(config, packed, context_parallel=False)
        own = [path[cache.shared_length(prompt) :] for prompt, path in zip(prompts, packed.paths, strict=True)]
        self.writings = [self._writing(cache.prompts, own, slots)]
        if len(cache.prefix_ids) and not cache.prefix.slots:
            self.writings.append(self._writing(cache.prefix, [packed.paths[0][: len(cache.prefix_ids)]], [0]))
        self.last_rows = self.to_device(np.array([path[-1] for path in packed.paths]))

    def _writing(self, store: KVStore, paths: Sequence[np.ndarray], slots: Sequence[int]) -> _Writing:
        lengths = list(map(len, paths))
        store.reserve(max(slots) + 1, max(lengths))
        store.open_up(store.length)
        indices = np.concatenate(paths), np.repeat(slots, lengths), np.concatenate(list(map(np.arange, lengths)))
        return _Writing(store, *map(self.to_device, indices))

    def remember(self, layer: int, key: Tensor, value: Tensor | None) -> None:
        for store, tokens, slots, offsets in self.writings:
            store.write(layer, slots, offsets, [part[tokens] for part in (key, value) if part is not None])
