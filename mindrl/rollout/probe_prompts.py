"""The prompts of the probe that compares the sampler's log-probs with the trainer's.

They are chosen so that each replica takes the code paths that real steps take.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from mindrl.data.prompts import LazyPrompts
from mindrl.inputs.inputs import Inputs
from mindrl.rollout.engine import RolloutEngine
from patches.devices.traits import Traits

_NEW_TOKENS = 16
_SHORT_SAMPLES, _LONG_SAMPLES = 4, 8
_MOST_PROMPTS_JOINED = 256


@dataclass(frozen=True)
class ProbeRound:
    """What each replica is asked in one round. The prompts are [tokens] ids, all of one length."""

    prompts: list[np.ndarray]
    samples_per_prompt: int
    new_tokens: int

    def __str__(self) -> str:
        count, length = len(self.prompts), len(self.prompts[0])
        prompts = "a prompt" if count == 1 else f"{count} prompts"
        return f"{prompts} of {length} tokens"


def _known_prompts(inputs: Inputs) -> list[np.ndarray]:
    """The ids of the prompts that are already tokenized: those for training, or else those for evaluation."""
    assert inputs.prompts
    train = inputs.prompts.train
    if isinstance(train, LazyPrompts):
        return [train.example.ids]
    sets = [train] if train else list(inputs.prompts.eval.values())
    return [prompt.ids for prompts in sets for prompt in prompts]


def _longest_sample(engine: RolloutEngine, inputs: Inputs, prompts: list[np.ndarray]) -> int:
    """The most tokens that a step's prompt and response can have together.

    It is not simply `max_model_len`. With unbounded prompts that is the model's whole context, which no step may come
    near.
    """
    recipe = inputs.recipe
    prompt = max(recipe.data.max_prompt_tokens or 0, *map(len, prompts))
    # The trainer never scores an evaluation's samples, and may have no room for them.
    response = max(recipe.rollout.max_new_tokens or recipe.eval.max_new_tokens or 0, _NEW_TOKENS)
    return min(prompt + response, inputs.max_model_len, engine.sampler.cache_tokens or inputs.max_model_len)


def _small_batch_limit(engine: RolloutEngine) -> int:
    """Above this many tokens, no pass of vLLM or SGLang runs as decoding does: in a graph, or through Ascend's MC2."""
    rollout = engine.sampler.spec.rollout
    if not rollout:
        return 0  # the native sampler has one path for every prefill
    return 2 * rollout.sequences_at_a_time(Traits()) + rollout.parallel.tp


def _long_prompt(prompts: list[np.ndarray], length: int, number: int, vocab_size: int) -> np.ndarray:
    """The `number`th prompt of `length` tokens, made of real prompts end to end.

    In random tokens, rounding would matter more than it does in a step.
    """
    order = np.random.default_rng(number).permutation(len(prompts))[:_MOST_PROMPTS_JOINED]
    text = np.concatenate([prompts[index] for index in order])
    ids = np.tile(text, ceil(length / len(text)))[-length:]
    # It starts as a prompt does, and then differs from the others, so that no prefix cache shortens the prefill.
    ids[:2] = (text[0], number % vocab_size)[:length]
    return ids


def short_round(inputs: Inputs) -> ProbeRound:
    """A round that draws a few tokens after one real prompt."""
    assert inputs.prompts
    new_tokens = min(_NEW_TOKENS, inputs.max_model_len - 1)
    return ProbeRound([inputs.prompts.example.ids[: inputs.max_model_len - new_tokens]], _SHORT_SAMPLES, new_tokens)


def long_round(engine: RolloutEngine, inputs: Inputs) -> ProbeRound:
    """A round that ends at the last position of a step's longest sample.

    It has enough prompts for their prefill to be above the engine's small-batch limit.
    """
    known = _known_prompts(inputs)
    longest = _longest_sample(engine, inputs, known)
    new_tokens = min(_NEW_TOKENS, longest // 2)
    count = _small_batch_limit(engine) // (longest - new_tokens) + 1
    if count > _LONG_SAMPLES:  # as many tokens are drawn in all
        new_tokens = ceil(new_tokens * _LONG_SAMPLES / count)
    vocab_size = engine.actor.spec.model.shape.vocab_size
    prompts = [_long_prompt(known, longest - new_tokens, number, vocab_size) for number in range(count)]
    return ProbeRound(prompts, ceil(_LONG_SAMPLES / count), new_tokens)
