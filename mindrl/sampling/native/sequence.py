"""A row of the batch: one sample, or several of a request that are equal so far."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from mindrl.protocol.requests import Request, Response
from mindrl.sampling.native.pages import Page


@dataclass(eq=False)
class Sequence:
    request: Request
    # By each sample's index in its group: one uniform number for every token that it may draw. None until it is needed.
    samples: dict[int, np.ndarray | None]
    # The prompt and what has been drawn, with room for the rest.
    buffer: np.ndarray
    length: int
    logprobs: list[float] = field(default_factory=list)
    pages: list[Page] = field(default_factory=list)
    # Tokens whose keys are in the cache, or whose passes are queued. The host may not know the last of them yet.
    computed: int = 0
    has_ended: bool = False

    @classmethod
    def start(cls, request: Request) -> "Sequence":
        buffer = np.empty(len(request.prompt_ids) + request.budget, np.int32)
        buffer[: len(request.prompt_ids)] = request.prompt_ids
        return cls(request, dict.fromkeys(request.positions), buffer, len(request.prompt_ids))

    @property
    def tokens(self) -> np.ndarray:
        return self.buffer[: self.length]

    @property
    def passes_left(self) -> int:
        """Before its budget is spent. The last token is drawn, and never computed."""
        return len(self.buffer) - 1 - self.computed

    def uniforms(self, position: int, count: int) -> list[np.ndarray]:
        """Each sample's, for drawing `count` tokens from `position` on. They depend on nothing but its seed."""
        request, found = self.request, []
        first = position - len(request.prompt_ids)
        for index, numbers in self.samples.items():
            if numbers is None:
                generator = np.random.default_rng([*request.seed, index])
                numbers = self.samples[index] = generator.random(request.drawn + request.budget)[request.drawn :]
            found.append(numbers[first : first + count])
        return found

    def append(self, token: int, logprob: float) -> None:
        self.buffer[self.length] = token
        self.length += 1
        self.logprobs.append(logprob)

    def fork(self, indices: list[int]) -> "Sequence":
        """Some of the samples, on their own. The caller holds the pages for them."""
        samples = {index: self.samples[index] for index in indices}
        return replace(self, samples=samples, buffer=self.buffer.copy(), logprobs=[*self.logprobs], pages=[*self.pages])

    def responses(self, finish: Literal["stop", "length", "paused"]) -> list[Response]:
        ids, logprobs = self.tokens[len(self.request.prompt_ids) :].copy(), np.array(self.logprobs, np.float32)
        return [Response(self.request.group, index, ids, logprobs, finish) for index in self.samples]
