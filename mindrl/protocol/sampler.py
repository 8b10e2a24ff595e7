"""The calls that a sampler answers on each rank."""

from abc import ABC, abstractmethod

from mindrl.protocol.requests import Request, Response

# The name of the native sampler among a worker's engines, and of the thread on which its loop runs.
NATIVE_SAMPLER = "native sampler"


class Sampler(ABC):
    """The ranks of a replica get the same calls. One of them returns the responses, and the others none."""

    @abstractmethod
    def start_sampling(self, requests: list[Request]) -> None:
        """Add requests to those that the replica is working on."""

    @abstractmethod
    def sample(self) -> list[Response]:
        """Return what has finished, after a short while at most."""

    @abstractmethod
    def pause(self) -> list[Response]:
        """Return every outstanding response as far as it has got, for a partial rollout."""

    @abstractmethod
    def stop_sampling(self) -> None:
        """Called once nothing is outstanding."""


class BorrowingSampler(Sampler):
    """The native sampler, which has no weights of its own: it borrows those of a `TrainingEngine`."""

    @abstractmethod
    def sleep(self, longest_sample: int) -> None:
        """Give the weights back, and forget the cached prefixes. `longest_sample` is that of all replicas."""


class InferenceEngine(Sampler):
    """vLLM or SGLang. It is also a `RoleEngine`, which gets its weights from the actor."""

    @abstractmethod
    def sleep(self) -> None:
        """Free the memory of the weights and the KV cache, for colocated training."""

    @abstractmethod
    def wake(self) -> None:
        """Take that memory back."""
