from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np


@dataclass
class Prompt:
    ids: np.ndarray
    # The last user message, before any template.
    text: str
    answer: Any
    row: dict[str, Any]
    # `file:line`, for messages.
    origin: str


@dataclass
class Sample:
    """One response. Per-token arrays are as long as `response_ids`; a group shares one `prompt_ids` array."""

    group: int | str
    prompt_ids: np.ndarray
    response_ids: np.ndarray
    finish: Literal["stop", "length"] = "stop"
    # None means that every token counts.
    loss_mask: np.ndarray | None = None
    sampler_logprobs: np.ndarray | None = None
    # The number of updates that the sampler's weights had had.
    weight_versions: np.ndarray | None = None
    # [tokens, layers, k]: the experts that the sampler chose, for the prompt's tokens and all but the last of these.
    routes: np.ndarray | None = None
    reward: float = 0.0
    # The verifiers' and reward model's weighted sum, before any length penalty, and its parts by metric name.
    score: float = 0.0
    details: dict[str, float] = field(default_factory=dict)
    # What the judging verifier said, and the answer that it found.
    correct: bool | None = None
    extracted: str | None = None
    # Why it has no grade, if a verifier failed on it. Such a sample is not trained on.
    failure: str | None = None
    prompt: Prompt | None = None
    text: str | None = None
    # What roles have computed: one number for the sample, or one per live token.
    columns: dict[str, Any] = field(default_factory=dict)

    @property
    def live_count(self) -> int:
        return len(self.response_ids) if self.loss_mask is None else int(np.count_nonzero(self.loss_mask))

    @property
    def advantage(self) -> float | None:
        """Its mean over the live tokens, once it has been assigned."""
        values = self.columns.get("advantages")
        return float(np.mean(values)) if values is not None and np.size(values) else None

    def live(self, per_token: np.ndarray) -> np.ndarray:
        return per_token if self.loss_mask is None else per_token[self.loss_mask]

    def for_engine(self, columns: dict[str, Any] | None = None) -> "Sample":
        """Only what a model needs, so that little is sent to workers."""
        ids = self.prompt_ids, self.response_ids
        return Sample(self.group, *ids, loss_mask=self.loss_mask, routes=self.routes, columns=columns or {})


def graded(samples: Iterable[Sample]) -> list[Sample]:
    """Those that count in their groups' baselines and in the loss."""
    return [sample for sample in samples if sample.failure is None]
