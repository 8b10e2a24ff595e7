"""One sample in the making: over several turns, and over pauses for new weights."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from mindrl.data.sample import Prompt, Routes, Sample
from mindrl.protocol.requests import Request, Response, SamplingSettings


@dataclass(eq=False)
class Episode:
    """A prompt and its response so far. `position` is its index among the samples of its `group`.

    `ids`, `logprobs`, `versions` and `is_drawn` have an entry for each token after the prompt, whether the policy drew
    it or an environment gave it. A token's version is the number of updates that the sampler's weights had had.
    """

    prompt: Prompt
    group: int
    position: int
    settings: SamplingSettings
    seed: tuple[int, ...]
    # Names its group to the engine, where groups of training and of evaluation may meet.
    ticket: int
    # The longest prompt with its response.
    context: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    is_drawn: list[bool] = field(default_factory=list)
    routes: Routes | None = None
    # Set when it has ended.
    finish: Literal["stop", "length"] | None = None
    # The turns begun, where the last one starts in `ids`, and the environment's instance and rewards.
    turns: int = 1
    turn_start: int = 0
    environment: Any = None
    reward: float = 0.0

    @property
    def room(self) -> int:
        """The number of tokens that the response may still grow by."""
        return min(self.settings.max_new_tokens, self.context - len(self.prompt.ids)) - len(self.ids)

    @property
    def last_turn(self) -> np.ndarray:
        """The [tokens] ids that the policy has drawn since the last observation."""
        return np.array(self.ids[self.turn_start :], dtype=np.int32)

    @property
    def before_last_turn(self) -> np.ndarray:
        """The [tokens] ids of the prompt and of all earlier turns, with their observations."""
        return self.tokens()[: len(self.prompt.ids) + self.turn_start] if self.turn_start else self.prompt.ids

    def tokens(self) -> np.ndarray:
        """The [tokens] ids of the prompt and the response. Until there is a response, it is the prompt's own array."""
        return np.concatenate([self.prompt.ids, np.array(self.ids, dtype=np.int32)]) if self.ids else self.prompt.ids

    def request(self, tokens: np.ndarray) -> Request:
        """The request for this episode's next tokens. `tokens` is what `self.tokens()` has given."""
        return Request(self.ticket, tokens, 1, self.settings, self.seed, self.room, self.position, sum(self.is_drawn))

    def _extend(self, ids: list[int], logprobs: list[float], version: int, is_drawn: bool) -> None:
        self.ids += ids
        self.logprobs += logprobs
        self.versions += [version] * len(ids)
        self.is_drawn += [is_drawn] * len(ids)

    def add_response(self, response: Response, version: int) -> None:
        """Append the tokens that the sampler drew, with weights that had had `version` updates."""
        self._extend(response.ids.tolist(), response.logprobs.tolist(), version, is_drawn=True)
        self.routes = response.routes

    def add_observation(self, ids: list[int]) -> None:
        """Append an environment's tokens, which are masked out of the loss, and begin the next turn."""
        self._extend(ids, [0.0] * len(ids), self.versions[-1], is_drawn=False)
        self.turns += 1
        self.turn_start = len(self.ids)

    def sample(self) -> Sample:
        """The ended episode as a `Sample`, which has no reward yet."""
        assert self.finish
        return Sample(
            self.group,
            self.prompt.ids,
            np.array(self.ids, dtype=np.int32),
            self.finish,
            loss_mask=None if all(self.is_drawn) else np.array(self.is_drawn),
            sampler_logprobs=np.array(self.logprobs, dtype=np.float32),
            weight_versions=np.array(self.versions, dtype=np.int32),
            routes=self.routes,
            prompt=self.prompt,
        )
