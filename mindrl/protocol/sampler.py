"""The calls that a sampler answers on each rank."""

from abc import ABC, abstractmethod

from mindrl.protocol.requests import Request, Response

# The name of the native sampler among a worker's engines, and of the thread on which its loop runs.
NATIVE_SAMPLER = "native sampler"


class Sampler(ABC):
    """A replica runs its own loop. Its first rank returns the responses, and the others none.

    `sample` may go to any rank alone. Other calls must go to all the ranks that step together: a replica's, or those of
    the replicas that share their experts.
    """

    @abstractmethod
    def start_sampling(self, requests: list[Request]) -> None:
        """Add requests to those that the replica is working on."""

    @abstractmethod
    def sample(self) -> list[Response]:
        """Return what has finished, after a short while at most. If the loop has failed, raise its error."""

    @abstractmethod
    def pause(self) -> list[Response]:
        """Return every outstanding response as far as it has got, for a partial rollout."""

    @abstractmethod
    def pause_group(self, group: int) -> None:
        """End one group's responses as far as they have got, so that it can go on elsewhere. `sample` returns them."""

    @abstractmethod
    def stop_sampling(self) -> None:
        """Wait until the loop rests. Called while nothing is outstanding, it also finds an engine that has died."""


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


class ServerLauncher(InferenceEngine):
    """A colocated engine that has a process of its own, which can die while the actor's lives."""

    @abstractmethod
    def relaunch(self) -> None:
        """Drop the replica's requests and its server, and launch another. That has dummy weights, and is asleep."""
