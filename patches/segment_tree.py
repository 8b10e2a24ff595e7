"""Who attends to whom in a packed token stream."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Neighbouring subtrees of up to this many tokens in all share one masked call.
_BLOCK = 128


class Segment(NamedTuple):
    start: int
    stop: int
    subtree_stop: int


class Call(NamedTuple):
    """Attention of some queries over some keys. With no mask it is causal from the top left."""

    queries: slice
    keys: slice
    mask: Tensor | None
    has_ancestors: bool


class SegmentTree:
    """A stream in depth-first order: token `i` sees token `j` when `j <= i < subtree_stops[j]`."""

    def __init__(self, subtree_stops: np.ndarray, device: torch.device) -> None:
        self.subtree_stops, self.device = subtree_stops, device
        starts = [0, *(np.flatnonzero(np.diff(subtree_stops)) + 1).tolist()]
        self.segments = [
            Segment(start, stop, int(subtree_stops[start]))
            for start, stop in zip(starts, [*starts[1:], len(subtree_stops)], strict=True)
        ]

    def _with_ancestors(self) -> Iterator[tuple[Segment, list[Segment]]]:
        path: list[Segment] = []
        for segment in self.segments:
            path = [ancestor for ancestor in path if ancestor.subtree_stop > segment.start]
            yield segment, path
            path = [*path, segment]

    @cached_property
    def paths(self) -> list[tuple[Segment, Tensor]]:
        """Each segment with the index of its keys: its ancestors' tokens, then its own."""
        return [
            (segment, torch.cat([torch.arange(s.start, s.stop, device=self.device) for s in (*ancestors, segment)]))
            for segment, ancestors in self._with_ancestors()
        ]

    @cached_property
    def calls(self) -> list[Call]:
        """Calls that cover each visible (query, key) pair once, ancestors first, and copy no key."""
        calls: list[Call] = []
        block = range(0)  # whole small subtrees under one parent
        block_depth = 0

        def close_block() -> None:
            if block:
                span = slice(block.start, block.stop)
                calls.append(Call(span, span, self._mask(block), block_depth > 0))

        for segment, ancestors in self._with_ancestors():
            if segment.start < block.stop:
                continue
            if block and len(ancestors) == block_depth and segment.subtree_stop - block.start <= _BLOCK:
                block = range(block.start, segment.subtree_stop)
                continue
            close_block()
            block, block_depth = range(segment.start, segment.subtree_stop), len(ancestors)
            if len(block) > _BLOCK:
                calls.append(
                    Call(slice(block.start, block.stop), slice(segment.start, segment.stop), None, bool(ancestors))
                )
                block = range(0)
        close_block()
        return calls

    def _mask(self, block: range) -> Tensor:
        index = np.arange(block.start, block.stop)
        visible = (index <= index[:, None]) & (index[:, None] < self.subtree_stops[index])
        return torch.from_numpy(np.where(visible, 0, -np.inf).astype(np.float32)).to(self.device)
