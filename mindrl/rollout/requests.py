"""The interface of a rollout engine: token ids in, token ids out."""

from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np

# The name of the native sampler among a worker's engines, and of the thread on which its loop runs.
NATIVE_SAMPLER = "native sampler"


@dataclass(frozen=True)
class SamplingSettings:
    max_new_tokens: int
    stop_ids: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Request:
    group: int
    prompt_ids: np.ndarray
    count: int
    settings: SamplingSettings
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
    """One rank of an engine. The ranks of a replica get the same calls, and one of them answers.

    vLLM and SGLang also have `load_weights`, `sleep`, `wake` and `take_usage`. The native sampler has `sleep`, and
    leaves the weights and the counting to the engine whose model it borrows.
    """

    def start_sampling(self, requests: list[Request]) -> None: ...

    def sample(self) -> list[Response]:
        """Return what has finished, after a short while at most."""

    def pause(self) -> list[Response]:
        """Return every outstanding response as far as it has got."""

    def stop_sampling(self) -> None:
        """Nothing is outstanding."""
