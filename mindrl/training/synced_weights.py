"""A training engine's part in a weight sync: as the actor it sends, and as a native sampler's model it receives."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from checkpoint_convert.regions import Region, full, within
from mindrl.protocol.weight_sync import Blocks, Bucket, Payload, WeightReceiver, WeightSender
from mindrl.training.lora.adapters import Adapters, MergedBlocks


class SyncedWeights(WeightReceiver, WeightSender):
    """A base of `Engine`."""

    adapters: Adapters | None

    @abstractmethod
    def _stored_blocks(self) -> AbstractContextManager[Blocks]:
        """Lend views of this rank's own weights, without any adapters, as regions of Hugging Face tensors."""

    @contextmanager
    def blocks(self, payload: Payload) -> Iterator[Blocks]:
        """Lend this rank's weights for a sync: by Hugging Face name, the regions that it holds and their tensors.

        The tensors are views of its own, except where `merged` adds an adapter in.
        """
        if payload == "adapters":
            assert self.adapters
            yield self.adapters.blocks()
            return
        with self._stored_blocks() as stored:
            yield MergedBlocks(stored, self.adapters) if self.adapters and payload == "merged" else stored

    def offered_blocks(self, payload: Payload) -> list[tuple[str, Region]]:
        with self.blocks("base" if payload == "merged" else payload) as own:
            return [(name, region) for name, blocks in own.items() for region, _ in blocks]

    def load_weights(self, buckets: Iterator[Bucket], version: int, payload: Payload) -> None:
        with self.blocks(payload) as own:
            for bucket in buckets:
                for name in bucket.keys() & own.keys():
                    for region, view in own[name]:
                        view.copy_(bucket[name][within(region, full(bucket[name].shape))])
