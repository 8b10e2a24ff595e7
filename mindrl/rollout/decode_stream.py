"""One token for each sequence, attending to the cache. A pass reads only device tensors, so a graph can replay it."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindrl.models.config import GPTConfig
from mindrl.models.stream import Stream
from mindrl.rollout.kv_cache import KVCache, KVStore


class Place(NamedTuple):
    """Where a sequence's keys are."""

    prefix_length: int
    prompt_slot: int
    prompt_length: int
    response_slot: int
    response_length: int


class _Grid(NamedTuple):
    """The part of a store that a pass reads. The `width` queries of a slot go into one product."""

    slots: int
    width: int
    length: int
    # Of the store, whose tensors move when it changes.
    capacity: tuple[int, int]


def _places_in_slot(slots: np.ndarray) -> np.ndarray:
    order = slots.argsort(kind="stable")
    places = np.empty_like(slots)
    places[order] = np.arange(len(slots)) - np.searchsorted(slots[order], slots[order])
    return places


def _grid(store: KVStore, slots: np.ndarray, length: int, rounded: Callable[[int], int]) -> tuple[_Grid, np.ndarray]:
    """And each query's cell in it."""
    places = _places_in_slot(slots)
    count, width, length = (rounded(int(size)) for size in (slots.max() + 1, places.max() + 1, length))
    grid = _Grid(min(count, store.slots), width, min(length, store.length), (store.slots, store.length))
    store.open_up(grid.length)
    return grid, slots * width + places


class DecodeBatch:
    """The inputs of the next `passes` passes. A row is computed once for all the sequences that are equal so far."""

    def __init__(
        self,
        cache: KVCache,
        places: Sequence[Place],
        tokens: Sequence[int],
        row_of: Sequence[int],
        passes: int,
        multiple: int,
        rounded: Callable[[int], int],
        device: torch.device,
    ) -> None:
        """`rounded` gives the sizes, so that batches may have one shape. What is added repeats the last entry."""
        firsts, table = np.unique(row_of, return_index=True)[1], np.array(places).T
        prefix_lengths, prompt_slots, prompt_lengths, slots, lengths = table[:, firsts]
        readings = [
            (cache.responses, slots, lengths, lengths.max() + passes - 1),
            (cache.prompts, prompt_slots, prompt_lengths, prompt_lengths.max()),
            *[(cache.prefix, 0 * slots, prefix_lengths, prefix_lengths.max())] * bool(prefix_lengths.any()),
        ]
        self.stores = [store for store, *_ in readings]
        self.grids, cells = zip(*(_grid(store, own, most, rounded) for store, own, _, most in readings), strict=True)
        positions = prefix_lengths + prompt_lengths + lengths - 1
        self.row_count, self.attended_pairs = len(firsts), int(positions.sum()) + len(firsts)

        def on_device(columns: Sequence[np.ndarray], size: int) -> Tensor:
            return torch.tensor(np.pad(columns, ((0, 0), (0, size - len(columns[0]))), "edge"), device=device)

        columns = [np.array(tokens)[firsts], positions, *(own for _, _, own, _ in readings), *cells]
        self.rows = on_device(columns, -(-rounded(len(firsts)) // multiple) * multiple)
        self.sequences = on_device([np.array(row_of), table[3]], rounded(len(places)))
        self.shape = self.stores, self.grids, self.rows.shape, self.sequences.shape

    def take_over(self, other: "DecodeBatch") -> None:
        """Become a batch of the same shape, in the memory that a graph reads."""
        self.rows.copy_(other.rows)
        self.sequences.copy_(other.sequences)

    def move_on(self, tokens: Tensor) -> None:
        """Each row is one sequence, which has drawn this token."""
        self.rows[0] = tokens[-1]
        self.rows[0, : len(tokens)] = tokens
        self.rows[1:3] += 1


class _Reading:
    """Rows of [query, key head] pairs, laid out by a store's slots and back."""

    def __init__(self, store: KVStore, grid: _Grid, cells: Tensor, kv_heads: int) -> None:
        self.store, self.grid, self.count = store, grid, grid.slots * kv_heads
        heads = torch.arange(kv_heads, device=cells.device)
        self.cells = (
            ((cells // grid.width * kv_heads)[:, None] + heads) * grid.width + cells[:, None] % grid.width
        ).view(-1)
        # An empty cell takes any row, and nothing reads its result.
        rows = torch.arange(len(self.cells), device=cells.device)
        self.rows = cells.new_zeros(self.count * grid.width).scatter_(0, self.cells, rows)

    def multiply(self, layer: int, left: Tensor, with_keys: bool) -> Tensor:
        """[rows, heads of a key head, size] times the keys, or [..., length] times the values."""
        stored = self.store.layers[layer][0 if with_keys else -1]
        right = stored[: self.grid.slots, :, : self.grid.length].flatten(0, 1)
        in_grid = left.index_select(0, self.rows).view(self.count, -1, left.shape[2])
        product = torch.bmm(in_grid, right.mT if with_keys else right)
        return product.view(len(self.rows), left.shape[1], -1).index_select(0, self.cells)


class DecodeStream(Stream):
    fills_cache = reads_cache = True

    def __init__(self, config: GPTConfig, batch: DecodeBatch) -> None:
        super().__init__(config, batch.rows[0], batch.rows[1])
        self.batch, (self.lengths, self.cells) = batch, batch.rows[2:].chunk(2)
        self.row_of, self.slots = batch.sequences
        self.offsets = self.lengths[0][self.row_of] - 1
        self.readings: dict[int, list[_Reading]] = {}

    @cached_property
    def unused(self) -> Tensor:
        """[rows, 1, the grids' lengths]"""
        pairs = zip(self.batch.grids, self.lengths, strict=True)
        return torch.cat([torch.arange(grid.length, device=own.device) >= own[:, None] for grid, own in pairs], 1)[
            :, None
        ]

    def remember(self, layer: int, key: Tensor, value: Tensor | None) -> None:
        parts = [part.index_select(0, self.row_of) for part in (key, value) if part is not None]
        self.batch.stores[0].write(layer, self.slots, self.offsets, parts)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, heads, size), kv_heads, batch = query.shape, key.shape[1], self.batch
        if kv_heads not in self.readings:
            parts = zip(batch.stores, batch.grids, self.cells, strict=True)
            self.readings[kv_heads] = [_Reading(*part, kv_heads) for part in parts]
        readings, query = self.readings[kv_heads], (query * self.scale).reshape(rows * kv_heads, -1, size)
        scores = torch.cat([reading.multiply(layer, query, with_keys=True) for reading in readings], 2)
        weights = scores.view(rows, heads, -1).masked_fill_(self.unused, -torch.inf).softmax(2, torch.float32)
        shares = weights.to(query.dtype).view_as(scores).split([grid.length for grid in batch.grids], 2)
        first, *others = (
            one.multiply(layer, share, with_keys=False) for one, share in zip(readings, shares, strict=True)
        )
        return sum(others, first).view(rows, heads, -1)
