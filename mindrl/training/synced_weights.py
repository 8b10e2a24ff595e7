"""A training engine's part in a weight sync: as the actor it sends, and as a native sampler's model it receives."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from checkpoint_convert.regions import Region
from mindrl.planning.sync_routes import BlockList
from mindrl.protocol.weight_sync import Arrivals, Blocks, Payload, Reader, WeightReceiver, WeightSender, views_within
from mindrl.training.lora.adapters import Adapters


class SyncedWeights(WeightReceiver, WeightSender):
    """A base of `Engine`."""

    adapters: Adapters | None

    @abstractmethod
    def _stored_blocks(self) -> AbstractContextManager[Blocks]:
        """Lend views of this rank's own weights, without any adapters, as regions of Hugging Face tensors."""

    @contextmanager
    def blocks(self, payload: Payload) -> Iterator[Blocks]:
        """Lend views of this rank's tensors of a payload: by Hugging Face name, the regions that it holds.

        For `merged` they are the base's, to which `reading` adds the adapters.
        """
        if payload == "adapters":
            assert self.adapters
            yield self.adapters.blocks()
            return
        with self._stored_blocks() as stored:
            yield stored

    @contextmanager
    def reading(self, payload: Payload) -> Iterator[Reader]:
        """Lend a function that reads what this rank sends. An adapter is merged into one piece at a time."""
        adapters = self.adapters if payload == "merged" else None
        with self.blocks(payload) as own:

            def read(name: str, region: Region) -> Iterator[tuple[Region, Tensor]]:
                for part, view in views_within(own, name, region):
                    yield part, adapters.merged(name, part, view) if adapters and name in adapters else view

            yield read

    def offered_blocks(self, payload: Payload) -> BlockList:
        with self.blocks(payload) as own:
            return [(name, region) for name, blocks in own.items() for region, _ in blocks]

    def wanted_blocks(self, payload: Payload) -> BlockList:
        return self.offered_blocks(payload)

    def load_weights(self, arrivals: Arrivals, version: int, payload: Payload) -> None:
        with self.blocks(payload) as own:
            arrivals.fill(own)
