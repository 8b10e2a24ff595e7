"""What the driver and an engine tell each other. This module does not import Megatron."""

from dataclasses import dataclass, field

import numpy as np

from checkpoint_convert.model_config import ModelConfig
from mindrl.config.schema import Role, Rollout
from mindrl.planning.flops import Work

# A sample's `logprobs` and `entropy`, or its `values`, at its live tokens.
Outputs = dict[str, np.ndarray]


@dataclass(frozen=True)
class Weights:
    """A Hub name or a folder, and the model that it holds."""

    location: str
    model: ModelConfig
    # The worker's node may hold only the worker's own files.
    partial: bool = False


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
    replays_routes: bool = False
    # Only for vLLM and SGLang.
    rollout: Rollout | None = None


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
