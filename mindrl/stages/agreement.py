"""Whether the sampler and the trainer give a token the same probability."""

import logging
from collections.abc import Sequence

import numpy as np

from mindrl.config.schema import Agreement
from mindrl.data.sample import Sample
from mindrl.errors import RunError
from mindrl.reporting.metrics import mult_prob_error
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.requests import Request, SamplingSettings
from mindrl.stages.inputs import Inputs

log = logging.getLogger("mindrl")
_PROBE_SAMPLES, _PROBE_TOKENS = 4, 16


def probe(engine: RolloutEngine, inputs: Inputs) -> float:
    """Draw a few tokens on every replica and score them with the actor. Returns the worst replica's error."""
    actor, replicas = engine.actor, engine.replica_count
    budget = min(_PROBE_TOKENS, inputs.sampling_context - 1)
    prompt = inputs.example_prompt.ids[: inputs.sampling_context - budget]
    settings = SamplingSettings(budget, frozenset(), actor.spec.temperature)
    engine.submit([Request(-1 - r, prompt, _PROBE_SAMPLES, settings, (0, r), budget) for r in range(replicas)])
    responses = []
    while engine.outstanding:
        responses += engine.collect()
    engine.release()
    samples = [
        Sample(one.group, prompt, one.ids, sampler_logprobs=one.logprobs, routes=one.routes) for one in responses
    ]
    for sample, outputs in zip(samples, actor.score(samples)(), strict=True):
        sample.columns["old_logprobs"] = outputs["logprobs"]
    error = max(mult_prob_error([s for s in samples if s.group == -1 - replica]) for replica in range(replicas))
    tolerance = engine.config.agreement.probe_tolerance
    if tolerance == "auto":
        tolerance = 1.002 if actor.spec.dtype == engine.sampler.spec.dtype == "float32" else 1.1
    if not error <= tolerance:
        raise RunError(
            f"after a weight sync, the {engine.config.engine} engine's log-probs differ from the trainer's: "
            f"token_mult_prob_error is {error:.4g}, above rollout.agreement.probe_tolerance ({tolerance:g}). "
            "A tensor is stale or misplaced, or the engine computes another model"
        )
    return error


def check_agreement(step: int, samples: Sequence[Sample], version: int, limits: Agreement) -> None:
    """Over the samples drawn wholly from the weights that scored them: older ones differ by design."""
    fresh = [one for one in samples if one.weight_versions is not None and np.all(one.weight_versions == version)]
    error = mult_prob_error([one for one in fresh if "old_logprobs" in one.columns])
    problem = f"step {step}: the sampler and the trainer disagree, with a token_mult_prob_error of {error:.4g}"
    if limits.stop and error > limits.stop:
        raise RunError(f"{problem}, above rollout.agreement.stop; this step was not saved")
    if limits.warn and error > limits.warn:
        log.warning("%s; see algorithm.importance.correction and rollout.replay_routes", problem)
