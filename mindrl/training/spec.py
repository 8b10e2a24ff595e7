"""What the driver and an engine tell each other. This module does not import Megatron."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from checkpoint_convert.layout import Layout
from checkpoint_convert.model_config import ModelConfig
from mindrl.config.schema import Role, Rollout
from mindrl.planning.flops import Work

if TYPE_CHECKING:
    from checkpoint_convert.adapters import AdapterSpec

# What a sync carries: the weights with any adapters merged in, or each apart.
Payload = Literal["merged", "base", "adapters"]
# A sample's `logprobs` and `entropy`, or its `values`, at its live tokens.
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    """A Hub name or a folder, and the model that it holds."""

    location: str
    model: ModelConfig
    # The worker's node may hold only the worker's own files.
    partial: bool = False
    # The recipe's, for files that do not record how their experts are cut.
    layout: Layout | None = None


@dataclass(frozen=True)
class EngineSpec:
    role: Role
    model: ModelConfig
    # None for a sampler, which gets them from the actor.
    weights: Weights | None
    dtype: str
    trainable: bool
    temperature: float
    token_budget: int = 0
    # Preferred, where they add little work.
    smaller_budgets: tuple[int, ...] = ()
    only_scores: bool = False
    replays_routes: bool = False
    # For deciding whether a sliding window matters.
    longest_sample: int = 0
    adapters: "AdapterSpec | None" = None
    # A PEFT folder, or a checkpoint's iteration. Without it the adapters are new, from `seed`.
    adapters_location: Path | None = None
    seed: int = 0
    # Only for vLLM and SGLang.
    rollout: Rollout | None = None

    @property
    def trains_weights(self) -> bool:
        return self.trainable and not self.adapters


@dataclass(frozen=True)
class NativeSamplerSpec:
    """Of one replica."""

    max_sequences: int
    cache_tokens: int
    # The most tokens that one prefill computes.
    prefill_tokens: int
    # A prompt with its response.
    longest_sequence: int
    # Whether the cache's memory stays allocated while the sampler sleeps, so that its graphs stay valid.
    keeps_cache: bool = False
    captures_graphs: bool = True
    # Whether finished sequences come back with a further turn.
    has_turns: bool = False
    # A kept cache is freed all the same for an update that may have a longer sample than this.
    longest_beside_cache: int = 0


@dataclass(frozen=True)
class Usage:
    """A rank's work, and its bytes on the device."""

    work: Work
    allocated: int
    peak: int
    # Each kernel that has been passed over so far, and why.
    notices: tuple[str, ...]


@dataclass
class UpdateResult:
    outputs: list[Outputs] = field(default_factory=list)
    statistics: dict[str, float] = field(default_factory=dict)
    grad_norm: float = 0.0
    # `overflow` is float16's loss scale being too high. Unless `applied`, the weights are unchanged.
    outcome: str = "applied"
