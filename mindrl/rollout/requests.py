"""The interface of a rollout engine: token ids in, token ids out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

import numpy as np

from mindrl.training.spec import Payload

if TYPE_CHECKING:
    from mindrl.rollout.sync.stream import Bucket

# Replicas hand in what they have finished this often, so that scoring overlaps with sampling.
PASSES_PER_CALL = 16


@dataclass(frozen=True)
class SamplingSettings:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    max_sequences: int = 64


@dataclass(frozen=True)
class Request:
    group: int
    prompt_ids: np.ndarray
    count: int
    # With a sample's index, this seeds its randomness, whatever batch or rank it lands on.
    seed: tuple[int, ...]
    # The most tokens to draw.
    budget: int
    # The index of its first sample.
    first: int = 0
    # Tokens at the end of `prompt_ids` that this sample drew earlier, before a pause or in another turn.
    drawn: int = 0

    @property
    def positions(self) -> range:
        return range(self.first, self.first + self.count)

    def sample_seed(self, position: int) -> int:
        """For an engine that takes one number."""
        return int(np.random.SeedSequence([*self.seed, position, self.drawn]).generate_state(1)[0])


@dataclass(frozen=True)
class Response:
    group: int
    position: int
    ids: np.ndarray
    logprobs: np.ndarray
    finish: Literal["stop", "length", "paused"]
    # [tokens, layers, k]: the experts of the prompt's tokens and all but the last of these.
    routes: np.ndarray | None = None


@runtime_checkable
class Sampler(Protocol):
    """One rank of an engine. The ranks of a replica get the same calls, and one of them answers."""

    def load_weights(self, buckets: Iterator["Bucket"], version: int, payload: Payload) -> None:
        """Must take every bucket, since other ranks wait for this one."""

    def start_sampling(self, requests: list[Request], settings: SamplingSettings) -> None: ...

    def sample(self) -> list[Response]:
        """Work for a short while, and return what has finished."""

    def pause(self) -> list[Response]:
        """Return every outstanding response as far as it has got."""

    def stop_sampling(self) -> None:
        """Nothing is outstanding."""
