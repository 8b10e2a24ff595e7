"""The two ways in which a round of weight sync travels: as one all-to-all on a device, or as messages over gloo."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.regions import Region, area, within
from mindrl.planning.sync_routes import Piece
from mindrl.protocol.weight_sync import Blocks, Reader, Round, StreamSpec, views_within

# A tensor's name, a region of it, and that region's values.
Part = tuple[str, Region, Tensor]
# A round on its way: the work to wait for, and the arriving parts that must then be copied to their places.
Started = tuple[list[Any], list[Part]]


def _pack(packed: Tensor, region: Region, parts: Iterable[tuple[Region, Tensor]]) -> None:
    for part, values in parts:
        packed[within(part, region)].copy_(values)


@dataclass
class Transport(ABC):
    """Carries the rounds of one sync."""

    spec: StreamSpec
    group: dist.ProcessGroup
    device: torch.device
    rounds: list[Round]
    read: Reader
    # The receiver's own tensors, if it is filled in place.
    targets: Blocks

    @abstractmethod
    def start(self, index: int) -> Started:
        """Start a round. The parts of the round two before it are lost then."""


@dataclass
class AllToAll(Transport):
    """Packs a round into one buffer for NCCL or HCCL. A copy on a device costs little beside the link."""

    def __post_init__(self) -> None:
        outgoing = max(sum(self._splits(own.sends)) for own in self.rounds)
        incoming = max(sum(self._splits(own.receives)) for own in self.rounds)
        # Two of each, so that one round is packed and unpacked while another travels.
        self.buffers = [
            [torch.empty(size, dtype=torch.uint8, device=self.device) for size in (outgoing, incoming)]
            for _ in range(2)
        ]

    def _splits(self, by_peer: Mapping[int, list[Piece]]) -> list[int]:
        sizes = {peer: sum(piece.size for piece in pieces) for peer, pieces in by_peer.items()}
        return [sizes.get(peer, 0) for peer in self.spec.members]

    def _views(self, buffer: Tensor, by_peer: Mapping[int, list[Piece]]) -> Iterator[Part]:
        """A round's pieces as they lie in a uint8 buffer, peer after peer."""
        offset = 0
        for peer in sorted(by_peer):
            for name, region, size in by_peer[peer]:
                dtype = self.spec.dtype_of(name)
                stretch = buffer[offset : offset + area(region) * dtype.itemsize]
                yield name, region, stretch.view(dtype).view([len(span) for span in region])
                offset += size

    def start(self, index: int) -> Started:
        own, (outgoing, incoming) = self.rounds[index], self.buffers[index % 2]
        for name, region, view in self._views(outgoing, own.sends):
            _pack(view, region, self.read(name, region))
        sent, received = self._splits(own.sends), self._splits(own.receives)
        work = dist.all_to_all_single(
            incoming[: sum(received)], outgoing[: sum(sent)], received, sent, group=self.group, async_op=True
        )
        return [work], list(self._views(incoming, own.receives))


class Messages(Transport):
    """Sends each piece over gloo from where it lies to where it belongs, if it is contiguous there.

    On the host a copy takes as long as the transfer. HCCL could not do this: it takes one message a peer at a time.
    """

    def _usable_as_it_is(self, piece: Piece, parts: Sequence[tuple[Region, Tensor]]) -> Tensor | None:
        if len(parts) != 1:
            return None
        region, view = parts[0]
        is_ready = view.dtype == self.spec.dtype_of(piece.name) and view.device == self.device and view.is_contiguous()
        return view if is_ready and region == piece.region else None

    def _empty(self, piece: Piece) -> Tensor:
        shape = [len(span) for span in piece.region]
        return torch.empty(shape, dtype=self.spec.dtype_of(piece.name), device=self.device)

    def start(self, index: int) -> Started:
        own, works, arriving = self.rounds[index], [], []
        rank_of = {number: rank for rank, number in enumerate(self.spec.members)}
        for peer, pieces in own.receives.items():
            for piece in pieces:
                places = views_within(self.targets, piece.name, piece.region) if self.targets else []
                tensor = self._usable_as_it_is(piece, places)
                if tensor is None:
                    tensor = self._empty(piece)
                    arriving.append((piece.name, piece.region, tensor))
                works.append(self.group.recv([tensor], rank_of[peer], 0))
        for peer, pieces in own.sends.items():
            for piece in pieces:
                parts = list(self.read(piece.name, piece.region))
                tensor = self._usable_as_it_is(piece, parts)
                if tensor is None:
                    tensor = self._empty(piece)
                    _pack(tensor, piece.region, parts)
                works.append(self.group.send([tensor], rank_of[peer], 0))
        return works, arriving
