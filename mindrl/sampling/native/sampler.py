"""One rank of the native sampler: the loop that all engines share, around a replica that borrows its weights."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

from mindrl.protocol.requests import Request
from mindrl.protocol.sampler import NATIVE_SAMPLER, BorrowingSampler
from mindrl.protocol.specs import NativeSamplerSpec
from mindrl.sampling.looping import LoopingSampler
from mindrl.sampling.native.peers import Peers
from mindrl.sampling.native.replica import Replica


class SampledModel(Protocol):
    """What the sampler borrows from the engine that holds the weights."""

    network: Any

    def for_sampling(self) -> AbstractContextManager[None]:
        """Keep `network`'s weights on the device, and ready for sampling, during the block."""


class NativeSampler(LoopingSampler, BorrowingSampler):
    """Generates with a training engine's own model, which it borrows from the first request until `sleep`."""

    def __init__(self, model: SampledModel, spec: NativeSamplerSpec) -> None:
        self.model, self.device = model, model.network.device
        peers = Peers(share_experts=model.network.layout.ep > 1)
        self.replica = Replica(model.network, spec, peers)
        self.weights: ExitStack | None = None
        self.start_loop(self.replica, peers, peers.is_first_of_replica, NATIVE_SAMPLER)

    def start_sampling(self, requests: list[Request]) -> None:
        if self.weights is None:
            self.weights = ExitStack()
            self.weights.enter_context(self.model.for_sampling())
        super().start_sampling(requests)

    def sleep(self, longest_sample: int = 0) -> None:
        self.stop_sampling()
        self.replica.sleep(longest_sample)
        if self.weights:
            self.weights.close()
            self.weights = None

    def close(self) -> None:
        """End the loop's thread, and drop the graphs."""
        self.end_loop()
        self.replica.runner.forget_graphs()  # NCCL's groups cannot be destroyed while a graph holds their collectives
