"""The interface of a rollout engine: token ids in, token ids out."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np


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


@dataclass(frozen=True)
class Response:
    group: int
    position: int
    ids: np.ndarray
    logprobs: np.ndarray
    finish: Literal["stop", "length"]


class RolloutEngine(Protocol):
    version: int

    def load_weights(self, version: int) -> None:
        """Sample from the actor's present weights, which have had `version` updates."""

    def submit(self, requests: list[Request], settings: SamplingSettings) -> None: ...

    def collect(self) -> list[Response]:
        """Wait for some responses. The list is empty only when none is outstanding."""
