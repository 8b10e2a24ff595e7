"""Whether the sampler and the trainer give a token the same probability."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Agreement
from mindrl.data.sample import Sample
from mindrl.errors import RunError
from mindrl.inputs.inputs import Inputs
from mindrl.protocol.requests import Request, Response, SamplingSettings
from mindrl.reporting.metrics import LogprobPair, logprob_pairs, mult_prob_error
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.probe_prompts import ProbeRound, long_round, short_round

log = logging.getLogger("mindrl")
_WRONG_AT_ONCE = "A tensor is stale or misplaced, or the engine computes another model"
_WRONG_WHEN_LONG = (
    "They agree after a short prompt, so the engine's rope differs at late positions, or its path for large batches "
    "is wrong, as when it has lost a table in sleep"
)


def _responses_of_all_replicas(engine: RolloutEngine, requests: list[Request]) -> list[Response]:
    """If a replica dies meanwhile, all is drawn again once its replacement has the actor's weights."""
    while True:
        if engine.is_restarting:
            engine.load_weights(engine.version or 0)
        responses: list[Response] = []
        engine.submit(requests)
        while engine.outstanding:
            responses += engine.collect()
        if not engine.is_restarting:
            return responses


def draw_by_replica(
    engine: RolloutEngine, prompts: Sequence[np.ndarray], samples_per_prompt: int, new_tokens: int
) -> list[list[Sample]]:
    """Generate for bare token ids, with no stop token and no reward, and return each replica's samples.

    The prompts are dealt to the replicas in turn. Their groups count down from -1, apart from a step's.
    """
    settings = SamplingSettings(new_tokens, frozenset(), engine.actor.spec.temperature)
    requests = [
        Request(-1 - index, prompt, samples_per_prompt, settings, (0, index), new_tokens, replica=index)
        for index, prompt in enumerate(prompts)
    ]
    by_replica: list[list[Sample]] = [[] for _ in range(engine.replica_count)]
    for one in _responses_of_all_replicas(engine, requests):
        index = -1 - one.group
        sample = Sample(one.group, prompts[index], one.ids, sampler_logprobs=one.logprobs, routes=one.routes)
        by_replica[index % len(by_replica)].append(sample)
    engine.release()
    return by_replica


def worst_replicas_error(
    trainer: RoleHandle, by_replica: list[list[Sample]], error: Callable[[list[LogprobPair]], float] = mult_prob_error
) -> float:
    """Score each replica's samples with the trainer, and return the largest of the replicas' errors."""
    outputs = iter(trainer.score([sample for own in by_replica for sample in own]))
    errors = []
    for own in by_replica:
        drawn = [sample.sampler_logprobs for sample in own if sample.sampler_logprobs is not None]
        errors.append(error([(next(outputs)["logprobs"], logprobs) for logprobs in drawn]))
    return float(np.max(errors))


def _round_error(engine: RolloutEngine, asked: ProbeRound) -> float:
    for_each_replica = [prompt for prompt in asked.prompts for _ in range(engine.replica_count)]
    drawn = draw_by_replica(engine, for_each_replica, asked.samples_per_prompt, asked.new_tokens)
    return worst_replicas_error(engine.actor, drawn)


def _tolerance(engine: RolloutEngine, in_half_precision: float) -> float:
    tolerance = engine.config.agreement.probe_tolerance
    if tolerance != "auto":
        return tolerance
    return 1.002 if engine.actor.spec.dtype == engine.sampler.spec.dtype == "float32" else in_half_precision


def probe(engine: RolloutEngine, inputs: Inputs) -> float:
    """Draw a few tokens on every replica and score them with the actor. Returns the worst error.

    An engine on shared devices has slept and woken by now. The native sampler does so between the two rounds.
    """
    errors = []
    for asked, tolerance, diagnosis in (
        (short_round(inputs), _tolerance(engine, in_half_precision=1.1), _WRONG_AT_ONCE),
        # After 1,500 tokens, bfloat16 alone has given SmolLM2-135M an error of up to 1.13.
        (long_round(engine, inputs), _tolerance(engine, in_half_precision=1.5), _WRONG_WHEN_LONG),
    ):
        errors.append(_round_error(engine, asked))
        if not errors[-1] <= tolerance:
            raise RunError(
                f"after a weight sync, the {engine.config.engine} engine's log-probs differ from the trainer's: "
                f"after {asked}, token_mult_prob_error is {errors[-1]:.4g}, above rollout.agreement.probe_tolerance "
                f"({tolerance:g}). {diagnosis}"
            )
    return max(errors)


def check_agreement(step: int, samples: Sequence[Sample], version: int, limits: Agreement) -> None:
    """Warn or stop if a step's `token_mult_prob_error` is above the `limits`.

    It counts the samples drawn wholly from the weights of `version`: off-policy ones differ by design.
    """
    fresh = [one for one in samples if one.weight_versions is not None and np.all(one.weight_versions == version)]
    error = mult_prob_error(logprob_pairs(fresh))
    problem = f"step {step}: the sampler and the trainer disagree, with a token_mult_prob_error of {error:.4g}"
    if limits.stop and error > limits.stop:
        raise RunError(f"{problem}, above rollout.agreement.stop; this step was not saved")
    if limits.warn and error > limits.warn:
        log.warning("%s; see algorithm.importance.correction and rollout.replay_routes", problem)
