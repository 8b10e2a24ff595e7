"""The plan of a weight sync, which the driver makes once and every rank follows, and the tensors that it moves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from checkpoint_convert.regions import Region
from mindrl.protocol.worker import Rendezvous

# What a sync carries: the weights with any LoRA adapters merged in, or each apart.
Payload = Literal["merged", "base", "adapters"]
# Whole tensors, by their Hugging Face names. They may be views of the actor's own, and are only to be read.
Bucket = dict[str, Tensor]
# Views of a rank's own tensors, as regions of Hugging Face tensors.
Blocks = Mapping[str, Sequence[tuple[Region, Tensor]]]


class WeightSender(ABC):
    """A rank of the actor, in a weight sync."""

    @abstractmethod
    def offered_blocks(self, payload: Payload) -> list[tuple[str, Region]]:
        """The regions of Hugging Face tensors that this rank can send in a weight sync."""


class WeightReceiver(ABC):
    """A rank of the sampler, in a weight sync."""

    @abstractmethod
    def load_weights(self, buckets: Iterator[Bucket], version: int, payload: Payload) -> None:
        """Take the weights of a sync. The rank's own worker calls this, since no weights pass through the driver."""


class Part(NamedTuple):
    """A region of a tensor, and the byte of its bucket at which that begins."""

    name: str
    region: Region
    offset: int


@dataclass
class BucketPlan:
    """The tensors that travel together, and which rank sends which part of them."""

    # Each tensor's shape and dtype.
    tensors: dict[str, tuple[tuple[int, ...], str]]
    # By the sender's rank: its range of the bucket's bytes, and the parts in that.
    senders: dict[int, tuple[slice, list[Part]]] = field(default_factory=dict)
    # In bytes.
    size: int = 0


@dataclass(frozen=True)
class StreamSpec:
    """The process group over which weights are synced. The senders are its first ranks."""

    plans: Mapping[Payload, list[BucketPlan]]
    # Each sender's rank among the actor's.
    senders: list[int]
    size: int
    rendezvous: Rendezvous
    # Whether the weights go through host memory and gloo, in place of the device's own backend.
    on_host: bool


def bytes_per_element(dtype: str) -> int:
    """For `float32`, `bfloat16` or `float16`."""
    return 4 if dtype == "float32" else 2


def aligned(size: int) -> int:
    """`size` in bytes, rounded up so that what follows it in a buffer can be viewed as any dtype."""
    return -(-size // 16) * 16
