"""The rollout engine's log-probs against the trainer's, on each path that a real step takes through the engine."""

from typing import NamedTuple

import numpy as np

from mindrl.cluster.role_handle import RoleHandle
from mindrl.data.sample import Sample
from mindrl.reporting.metrics import LogprobPair, mult_prob_error
from mindrl.rollout.agreement import draw_by_replica, worst_replicas_error
from mindrl.rollout.engine import RolloutEngine

# Of the error above 1, at a temperature of 1. The doctor's random models show a tenth to two fifths of this on CPU.
_ALLOWED = {"float32": 2e-4, "float16": 0.008, "bfloat16": 0.05}


class Case(NamedTuple):
    """A batch of random prompts, sized to take one path through the rollout engine."""

    name: str
    # For each replica.
    prompts: int
    prompt_tokens: int
    samples_per_prompt: int
    new_tokens: int


class Agreement(NamedTuple):
    """A case's samples, and the worst replica's ratio between its probabilities and the trainer's: 1 is exact."""

    case: Case
    # By replica.
    samples: list[list[Sample]]
    error: float
    allowed: float

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed


def cases(longest: int, max_sequences: int) -> list[Case]:
    """The cases for an engine that takes `max_sequences` at a time, of up to `longest` tokens. The longest is last."""
    short = min(8, longest // 2)
    medium = min(64, longest - 1)
    new = min(32, longest // 2)
    few = min(4, max_sequences)
    # Engines choose their kernels by the tokens in a pass. vllm-ascend's limit for MC2 follows `max_sequences`.
    prefilled = max(32, 4 * max_sequences // medium)
    return [
        Case("a small batch", 1, min(short, max_sequences // few), few, new),
        Case(f"a full batch of {max_sequences}", 1, short, max_sequences, min(4, new)),
        Case(f"a prefill of {prefilled * medium} tokens", prefilled, medium, 1, 1),
        Case(f"positions up to {longest}", 1, longest - new, min(8, max_sequences), new),
    ]


def _draw(engine: RolloutEngine, case: Case) -> list[list[Sample]]:
    spec = engine.actor.spec
    replicas = engine.replica_count
    random = np.random.default_rng([case.prompts, case.prompt_tokens, case.samples_per_prompt])
    prompts = random.integers(spec.model.shape.vocab_size, size=(case.prompts * replicas, case.prompt_tokens))
    return draw_by_replica(engine, list(prompts.astype(np.int32)), case.samples_per_prompt, case.new_tokens)


def routes_may_differ(trainer: RoleHandle) -> bool:
    """Whether the trainer chooses experts for itself: in a mixture of experts without routing replay."""
    return bool(trainer.spec.model.shape.experts) and not trainer.spec.replays_routes


def _median_ratio(pairs: list[LogprobPair]) -> float:
    """The median ratio of the two probabilities of a token, the larger over the smaller.

    Rounding gives a fifth of the tokens another last expert, and those would make up most of a mean.
    """
    differences = [np.abs(trainer - sampler) for trainer, sampler in pairs]
    return float(np.exp(np.median(np.concatenate(differences))))


def worst_error(trainer: RoleHandle, by_replica: list[list[Sample]]) -> float:
    """The worst replica's `token_mult_prob_error` against the trainer, or its median ratio if routes may differ."""
    return worst_replicas_error(trainer, by_replica, _median_ratio if routes_may_differ(trainer) else mult_prob_error)


def measure(engine: RolloutEngine, version: int, chosen: list[Case]) -> list[Agreement]:
    """Sample each case, and compare its log-probs with the trainer's.

    As at the start of a step, the engine first sleeps, gets the actor's weights of `version`, and wakes.
    """
    engine.sleep()
    engine.load_weights(version)
    drawn = [_draw(engine, case) for case in chosen]
    engine.sleep()
    actor = engine.actor
    tolerance = max(_ALLOWED[handle.spec.dtype] for handle in (actor, engine.sampler))
    allowed = 1 + tolerance / min(actor.spec.temperature, 1)
    return [Agreement(case, own, worst_error(actor, own), allowed) for case, own in zip(chosen, drawn, strict=True)]
