"""A rank's part of the plan of a weight sync, which the driver makes once, and the tensors that it moves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from checkpoint_convert.regions import Region, area, overlap, within
from mindrl.planning.sync_routes import BlockList, Piece
from mindrl.protocol.worker import Rendezvous

# What a sync carries: the weights with any LoRA adapters merged in, or each apart.
Payload = Literal["merged", "base", "adapters"]
# Whole tensors, by their Hugging Face names. They may be views of the actor's own, and are only to be read.
Bucket = dict[str, Tensor]
# Views of a rank's own tensors, as regions of Hugging Face tensors.
Blocks = Mapping[str, Sequence[tuple[Region, Tensor]]]
# Given a tensor's name and a region that the rank holds, the parts that make up that region, with their values.
Reader = Callable[[str, Region], Iterable[tuple[Region, Tensor]]]


@lru_cache(2**14)  # every layer is cut alike
def _common_part(held: Region, region: Region) -> tuple[Region, tuple[slice, ...]] | None:
    common = overlap(held, region)
    return (common, within(common, held)) if area(common) else None


def views_within(blocks: Blocks, name: str, region: Region) -> list[tuple[Region, Tensor]]:
    """The parts of `blocks` that lie in a region of the tensor `name`, each with its view."""
    if whole_blocks := [block for block in blocks[name] if block[0] == region]:
        return whole_blocks
    parts = []
    for held, view in blocks[name]:
        if found := _common_part(held, region):
            common, index = found
            parts.append((common, view[index]))
    return parts


class Arrivals(ABC):
    """The weights that one sync brings to a rank. They travel as they are taken, in either of two ways."""

    @abstractmethod
    def fill(self, blocks: Blocks) -> None:
        """Copy each piece straight into the views that hold it."""

    @abstractmethod
    def buckets(self) -> Iterator[Bucket]:
        """Yield whole tensors, a bucket at a time. Each bucket is cleared when the next is asked for.

        The ranks of a TP group get as many buckets, and may wait for each other between them.
        """


class WeightSender(ABC):
    """A rank of the actor, in a weight sync."""

    @abstractmethod
    def offered_blocks(self, payload: Payload) -> BlockList:
        """The regions of Hugging Face tensors that this rank can send in a weight sync."""


class WeightReceiver(ABC):
    """A rank of the sampler, in a weight sync."""

    @abstractmethod
    def wanted_blocks(self, payload: Payload) -> BlockList:
        """The regions of Hugging Face tensors that this rank must get in a weight sync. It gets no others."""

    @abstractmethod
    def load_weights(self, arrivals: Arrivals, version: int, payload: Payload) -> None:
        """Take the weights of a sync. The rank's own worker calls this, since no weights pass through the driver."""


@dataclass
class Round:
    """What a rank sends and receives at one time. Peers are numbered as in `StreamSpec.members`."""

    # By the peer, in the order in which they lie in the buffers.
    sends: dict[int, list[Piece]] = field(default_factory=dict)
    receives: dict[int, list[Piece]] = field(default_factory=dict)
    # The number of the rank's buckets that are complete after this round.
    complete: int = 0


@dataclass
class RankPlan:
    """What one rank does in a sync of one payload. All ranks have as many rounds."""

    rounds: list[Round] = field(default_factory=list)
    # The tensors that it wants, by name with their whole shapes, in the order in which they are complete.
    buckets: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    # By name, the pieces that a colocated sampler takes from the actor in its own process.
    local: dict[str, list[Piece]] = field(default_factory=dict)


@dataclass(frozen=True)
class StreamSpec:
    """A rank's end of weight sync: its plans, and the process group in which it follows them."""

    plans: Mapping[Payload, RankPlan]
    # In which the weights travel, except for `fp32_tensors`.
    dtype: str
    fp32_tensors: frozenset[str]
    # The actor's ranks are numbered first, and then those of a sampler that is not colocated.
    number: int
    # The numbers of those that send or receive, in the order of their ranks in the group.
    members: list[int]
    # No earlier group at this rendezvous has had it.
    group_name: str
    rendezvous: Rendezvous
    # Whether the weights go through host memory and gloo, in place of the device's own backend.
    on_host: bool

    def dtype_of(self, name: str) -> torch.dtype:
        """The dtype in which a tensor travels."""
        return torch.float32 if name in self.fp32_tensors else getattr(torch, self.dtype)


def bytes_per_element(dtype: str) -> int:
    """For `float32`, `bfloat16` or `float16`."""
    return 4 if dtype == "float32" else 2
