"""Stored keys and values, and the two kinds of stream that use them.

A prompt's keys are stored once and read once for its whole group. A response's keys have a slot of
their own, which passes to the next sequence without a copy.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mindrl.data.packing import pack
from mindrl.models.config import GPTConfig
from mindrl.models.stream import Stream, TreeStream, length_multiple


class KVStore:
    """For each layer, keys and values as [slots, heads, length, size]. It grows as needed."""

    def __init__(self) -> None:
        self.layers: dict[int, list[Tensor]] = {}
        self.slots = self.length = 0

    def reserve(self, slots: int, length: int, longest: int) -> None:
        self.slots = max(self.slots, slots)
        if length > self.length:
            self.length = min(max(length, 2 * self.length, 64), max(longest, length))

    def write(self, layer: int, slots: Tensor, offsets: Tensor, parts: Sequence[Tensor]) -> None:
        # Zeros, since unused places are still multiplied by their zero weight.
        stored = self.layers.setdefault(layer, [part.new_zeros(0, part.shape[1], 0, part.shape[2]) for part in parts])
        for index, part in enumerate(parts):
            more_slots, more_length = self.slots - stored[index].shape[0], self.length - stored[index].shape[2]
            if more_slots or more_length:
                stored[index] = F.pad(stored[index], (0, 0, 0, more_length, 0, 0, 0, more_slots))
            stored[index][slots, :, offsets] = part


class PrefillStream(TreeStream):
    fills_cache = True

    def __init__(self, config: GPTConfig, store: KVStore, prompts: Sequence[np.ndarray], slots: Sequence[int]) -> None:
        packed = pack(prompts, length_multiple(config, context_parallel=False))
        super().__init__(config, packed, context_parallel=False)
        lengths = [len(prompt) for prompt in prompts]
        store.reserve(max(slots) + 1, max(lengths), max(lengths))
        sources = np.concatenate(packed.paths)
        self.store, self.sources = store, self.to_device(sources)
        self.slots, self.offsets = self.to_device(np.repeat(slots, lengths)), self.to_device(packed.positions[sources])
        self.last_rows = self.to_device(np.array([path[-1] for path in packed.paths]))

    def remember(self, layer: int, key: Tensor, value: Tensor | None) -> None:
        self.store.write(
            layer, self.slots, self.offsets, [part[self.sources] for part in (key, value) if part is not None]
        )


class _Reading:
    """Queries, one per sequence, attending to slots of a store. Those of one slot go into one product."""

    def __init__(self, stream: Stream, store: KVStore, slots: np.ndarray, lengths: np.ndarray) -> None:
        seen = Counter[int]()
        places = []
        for slot in slots.tolist():
            places.append(seen[slot])
            seen[slot] += 1
        self.store, self.slots, self.places = store, stream.to_device(slots), stream.to_device(np.array(places))
        self.slot_count, self.width, self.length = int(slots.max()) + 1, max(places) + 1, int(lengths.max())
        slot_lengths = np.ones(self.slot_count, dtype=np.int64)
        slot_lengths[slots] = lengths
        self.unused = stream.to_device(np.arange(self.length) >= slot_lengths[:, None])[:, None, None]

    def attend(self, layer: int, query: Tensor) -> tuple[Tensor, Tensor]:
        """The output [sequences, heads, size] and its log-sum-exp [sequences, heads, 1]."""
        stored = [part[: self.slot_count, :, : self.length] for part in self.store.layers[layer]]
        keys, values, kv_heads = stored[0], stored[-1], stored[0].shape[1]
        grid = query.new_zeros(self.slot_count, kv_heads, self.width, query.shape[1] // kv_heads, query.shape[2])
        grid[self.slots, :, self.places] = query.unflatten(1, (kv_heads, -1))
        scores = (grid.flatten(2, 3) @ keys.mT).float().masked_fill_(self.unused, -torch.inf)
        weights = scores.softmax(-1)
        logsumexp = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
        output, logsumexp = (
            result.unflatten(2, (self.width, -1))[self.slots, :, self.places].flatten(1, 2)
            for result in (weights.to(values.dtype) @ values, logsumexp)
        )
        return output, logsumexp


class DecodeStream(Stream):
    """The newest token of each sequence."""

    fills_cache = reads_cache = True

    def __init__(
        self, config: GPTConfig, prompts: KVStore, responses: KVStore, sequences: np.ndarray, longest: int
    ) -> None:
        """A row of `sequences` is (token, prompt slot, prompt length, response slot, response length)."""
        tokens, prompt_slots, prompt_lengths, slots, lengths = sequences.T
        self.count, self.filler = len(tokens), -len(tokens) % length_multiple(config, context_parallel=False)
        super().__init__(
            config, np.pad(tokens, (0, self.filler)), np.pad(prompt_lengths + lengths - 1, (0, self.filler))
        )
        responses.reserve(int(slots.max()) + 1, int(lengths.max()), longest)
        self.prompts = _Reading(self, prompts, prompt_slots, prompt_lengths)
        self.responses = _Reading(self, responses, slots, lengths)
        self.offsets, self.last_rows = self.to_device(lengths - 1), self.to_device(np.arange(self.count))

    def remember(self, layer: int, key: Tensor, value: Tensor | None) -> None:
        parts = [part[: self.count] for part in (key, value) if part is not None]
        self.responses.store.write(layer, self.responses.slots, self.offsets, parts)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = query[: self.count] * self.scale
        from_prompt, prompt_logsumexp = self.prompts.attend(layer, query)
        from_response, response_logsumexp = self.responses.attend(layer, query)
        output = from_prompt.lerp_(from_response, (response_logsumexp - prompt_logsumexp).sigmoid().to(query.dtype))
        return F.pad(output, (0, 0, 0, 0, 0, self.filler)) if self.filler else output
