"""Writes a rank's share of a checkpoint, with no collective; in the background, from a copy in host memory."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, wait
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.formats.run_files import write_run_file
from checkpoint_convert.formats.run_index import KINDS, Kind, block_key, kinds_of, rank_file, stored_dtype
from checkpoint_convert.written import naming
from mindrl.host import start_thread
from mindrl.protocol.checkpoints import WriteStatus
from mindrl.training.held_state import HeldState

# Gives the part of this number and kind as a contiguous tensor on the host.
_OnHost = Callable[[int, Kind], Tensor]


def _dtype(held: HeldState) -> torch.dtype:
    return getattr(torch, stored_dtype(held.part.dtype, held.part.trained))


class StateWriter:
    """Writes the parts `own` as the files of `rank`, one checkpoint at a time."""

    def __init__(self, own: Sequence[HeldState], rank: int, on_progress: Callable[[], None]) -> None:
        self.own, self.rank, self.on_progress = own, rank, on_progress
        # Kept from save to save, since touching new memory takes several times as long as copying into it.
        self._copies: dict[tuple[int, Kind], Tensor] = {}
        # What the background thread is doing or last did.
        self._work: Future[None] | None = None
        self._is_closing = threading.Event()

    def reserve_host_copy(self) -> None:
        """Allocate the host's copy of the state, unless that is done, and have its pages mapped in the background."""
        if self._copies:
            return
        arrays = []
        for number, held in enumerate(self.own):
            for kind in kinds_of(held.part.trained):
                like = held.tensor(kind)
                # numpy asks for huge pages. Pinned memory would be rounded up to powers of two.
                arrays.append(np.empty(like.numel() * _dtype(held).itemsize, np.uint8))
                self._copies[number, kind] = torch.from_numpy(arrays[-1]).view(_dtype(held)).view(like.shape)

        def touch() -> None:
            for array in arrays:
                array.fill(0)
                self.on_progress()

        self._work = start_thread("checkpoint", touch)

    @torch.no_grad()
    def start(self, iteration: Path, in_background: bool) -> None:
        """Write the files of the checkpoint whose `iter_N` is `iteration`. `status` tells how that went.

        When it returns, the state may change: it is on disk, or `in_background` it has been copied.
        """
        if in_background:
            self.reserve_host_copy()
        if self._work:
            wait([self._work])
        if in_background:
            for (number, kind), copy in self._copies.items():
                copy.copy_(self.own[number].tensor(kind))
                self.on_progress()
            self._work = start_thread("checkpoint", partial(self._write, iteration, lambda *key: self._copies[key]))
            return

        @lru_cache(maxsize=1)
        def on_host(number: int, kind: Kind) -> Tensor:
            # Always a copy: a storage that numpy has seen can no longer be offloaded.
            held = self.own[number]
            return held.tensor(kind).to("cpu", _dtype(held), copy=True, memory_format=torch.contiguous_format)

        self._work = Future()
        try:
            self._write(iteration, on_host)
        except OSError as error:
            self._work.set_exception(error)
        except BaseException:
            self._work = None
            raise
        else:
            self._work.set_result(None)

    def _write(self, iteration: Path, on_host: _OnHost) -> None:
        @lru_cache(maxsize=1)
        def views(number: int, kind: Kind) -> list[Tensor]:
            return self.own[number].views(on_host(number, kind))

        def block(number: int, kind: Kind, place: int) -> Tensor:
            if self._is_closing.is_set():
                raise CancelledError
            self.on_progress()
            return views(number, kind)[place]

        for kind in KINDS:
            planned = {}
            for number, held in enumerate(self.own):
                if kind not in kinds_of(held.part.trained):
                    continue
                for place, (name, region) in enumerate(held.part.blocks):
                    make = partial(block, number, kind, place)
                    planned[block_key(name, region)] = PlannedTensor(tuple(map(len, region)), _dtype(held), make)
            if planned:
                path = iteration.parent / rank_file(iteration.name, kind, self.rank)
                with naming(path):
                    write_run_file(path, planned)

    def status(self, waits: bool) -> WriteStatus:
        """How the write that was last started stands; with `waits`, once it has ended."""
        assert self._work
        if not waits and not self._work.done():
            return WriteStatus(has_ended=False)
        try:
            self._work.result()
        except OSError as error:
            return WriteStatus(has_ended=True, error=error)
        return WriteStatus(has_ended=True)

    def close(self) -> None:
        """Give up a write that is still going on, and free the host's copy."""
        self._is_closing.set()
        if self._work:
            wait([self._work])
        self._copies.clear()
