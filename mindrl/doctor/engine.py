"""The rollout engine's log-probs against the trainer's, on each path that a real step takes through the engine."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from checkpoint_convert import CheckpointError
from checkpoint_convert.model_config import ModelConfig
from mindrl.data.sample import Sample
from mindrl.doctor.depth import with_fields
from mindrl.doctor.session import Session
from mindrl.reporting.metrics import mult_prob_error
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.requests import Request, SamplingSettings
from mindrl.training.role import RoleHandle
from mindrl.training.spec import Weights

# Of `token_mult_prob_error` above 1, at a temperature of 1. About three times what the doctor's random models show.
_ALLOWED = {"float32": 2e-4, "float16": 0.008, "bfloat16": 0.05}


class Case(NamedTuple):
    name: str
    # For each replica.
    prompts: int
    prompt_tokens: int
    samples_per_prompt: int
    new_tokens: int


class Agreement(NamedTuple):
    case: Case
    # By replica.
    samples: list[list[Sample]]
    error: float
    allowed: float

    @property
    def holds(self) -> bool:
        return self.error <= self.allowed


def cases(longest: int, max_sequences: int) -> list[Case]:
    short, new = min(8, longest // 2), min(32, longest // 2)
    medium = min(64, longest - 1)
    # Engines choose their kernels by the tokens in a pass. vllm-ascend's limit for MC2 follows `max_sequences`.
    prefilled = max(32, 4 * max_sequences // medium)
    return [
        Case("a small batch", 1, short, min(4, max_sequences), new),
        Case(f"a full batch of {max_sequences}", 1, short, max_sequences, min(4, new)),
        Case(f"a prefill of {prefilled * medium} tokens", prefilled, medium, 1, 1),
        Case(f"positions up to {longest}", 1, longest - new, min(4, max_sequences), new),
    ]


def _draw(engine: RolloutEngine, case: Case) -> list[list[Sample]]:
    spec, replicas = engine.actor.spec, engine.replica_count
    random = np.random.default_rng([case.prompts, case.prompt_tokens, case.samples_per_prompt])
    prompts = random.integers(spec.model.shape.vocab_size, size=(case.prompts * replicas, case.prompt_tokens))
    prompts = prompts.astype(np.int32)
    settings = SamplingSettings(case.new_tokens, frozenset(), spec.temperature)
    requests = [
        Request(group, prompt, case.samples_per_prompt, settings, (0, group), case.new_tokens)
        for group, prompt in enumerate(prompts)
    ]
    engine.submit(requests)
    by_replica: list[list[Sample]] = [[] for _ in range(replicas)]
    while engine.outstanding:
        for one in engine.collect():
            sample = Sample(one.group, requests[one.group].prompt_ids, one.ids, sampler_logprobs=one.logprobs)
            by_replica[one.group % replicas].append(replace(sample, routes=one.routes))
    engine.release()
    return by_replica


def _worst_error(trainer: RoleHandle, by_replica: list[list[Sample]]) -> float:
    samples = [sample for own in by_replica for sample in own]
    for sample, outputs in zip(samples, trainer.score(samples)(), strict=True):
        sample.columns["old_logprobs"] = outputs["logprobs"]
    return float(np.max([mult_prob_error(own) for own in by_replica]))


def measure(engine: RolloutEngine, version: int, chosen: list[Case]) -> list[Agreement]:
    """After a sleep, a weight sync and a wake, as at the start of a step."""
    engine.sleep()
    engine.load_weights(version)
    drawn = [_draw(engine, case) for case in chosen]
    engine.sleep()
    actor = engine.actor
    allowed = 1 + max(_ALLOWED[role.spec.dtype] for role in (actor, engine.sampler)) / min(actor.spec.temperature, 1)
    return [Agreement(case, own, _worst_error(actor, own), allowed) for case, own in zip(chosen, drawn, strict=True)]


def _other_ropes(fields: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """(what an engine might take instead, the config's fields for that)"""
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    rope = dict(fields.get(key) or {})
    kind, base = rope.get("rope_type", rope.get("type", "default")), {k: rope[k] for k in rope.keys() & {"rope_theta"}}
    if kind == "yarn":
        truncate = not rope.get("truncate", True)
        yield f"truncate={str(truncate).lower()}", {key: {**rope, "truncate": truncate}}
        yield "no mscale", {key: {name: value for name, value in rope.items() if not name.startswith("mscale")}}
    for name in sorted(rope.keys() - {"rope_type", "type", "rope_theta", "factor", "truncate"}):
        yield f"no {name}", {key: {other: value for other, value in rope.items() if other != name}}
    if kind != "default":
        yield f"no factor, and so no {kind} scaling", {key: {**base, "rope_type": "default"}}
    if kind == "yarn":
        yield "attention_factor=1", {key: {**rope, "attention_factor": 1.0}}
    yield "rope_theta=10000", {key: {**rope, "rope_theta": 1e4}} if base else {"rope_theta": 1e4}
    if "kv_lora_rank" in fields:
        interleaves = not fields.get("rope_interleave", True)
        yield f"rope_interleave={str(interleaves).lower()}", {"rope_interleave": interleaves}


def _other_models(model: ModelConfig) -> Iterator[tuple[str, ModelConfig]]:
    for setting, changes in _other_ropes(dict(model.fields)):
        try:
            yield setting, with_fields(model, {**model.fields, **changes})
        except CheckpointError:  # that rope type needs the field
            continue


def engines_rope(session: Session, checkpoint: Path, failed: list[Agreement]) -> str | None:
    """A rope setting under which a copy of the trainer agrees with what the engine has drawn."""
    actor = session.roles["actor"]
    spec = replace(actor.spec, trainable=False)
    for setting, model in _other_models(spec.model):
        weights = Weights(session.inputs.recipe.model.path if spec.adapters else str(checkpoint), model)
        adapters = next(checkpoint.glob("iter_*")) if spec.adapters else None
        trial = RoleHandle(
            "trial", replace(spec, model=model, weights=weights, adapters_location=adapters), actor.workers
        )
        trial.shares_prefixes = actor.shares_prefixes
        actor.workers.submit(None, "add_engine", [(trial.name, trial.spec)] * actor.workers.size).result()
        if all(_worst_error(trial, one.samples) <= one.allowed for one in failed):
            return setting
    return None
