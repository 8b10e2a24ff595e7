"""A step's samples and their rewards: drawn, or replayed."""

import logging

from mindrl.data.prompt_stream import PromptStream
from mindrl.data.sample import Sample
from mindrl.reporting.metrics import Metrics, by_group, sample_metrics
from mindrl.rewards.scorer import shaped_reward
from mindrl.stages.generation import Generator

log = logging.getLogger("mindrl")


def draw_samples(generator: Generator, prompts: PromptStream, step: int, metrics: Metrics) -> list[Sample]:
    """With dynamic sampling, groups of equal scores give way to new prompts. Metrics cover all that were drawn."""
    recipe = generator.inputs.recipe
    rollout, rounds = recipe.rollout, recipe.algorithm.dynamic_sampling_rounds
    settings, wanted = generator.settings(None, rollout), rollout.prompts_per_step
    drawn: list[Sample] = []
    for _ in range(rounds):
        drawn += generator.generate(
            prompts.take(wanted), rollout.samples_per_prompt, settings, (recipe.run.seed, step), metrics
        )
        groups = by_group(drawn)
        varied = sum(map(_is_varied, groups))
        if varied >= wanted:
            break
    for sample in drawn:
        sample.reward = shaped_reward(sample, recipe.reward, settings.max_new_tokens)
    metrics.update(sample_metrics(drawn))
    if rounds == 1:
        return drawn
    metrics["rollout/rounds"] = len(groups) // wanted
    if varied < wanted:
        log.warning(
            "step %d: %d rounds gave %d of %d groups with varied scores; flat ones fill the rest",
            step,
            rounds,
            varied,
            wanted,
        )
    return [sample for group in sorted(groups, key=_is_varied, reverse=True)[:wanted] for sample in group]


def vary_flat_groups(samples: list[Sample]) -> None:
    """The metrics keep the real rewards. A lone sample gets its amount by its place in the step."""
    for number, group in enumerate(by_group(samples)):
        if len({sample.reward for sample in group}) == 1:
            for index, sample in enumerate(group):
                sample.reward += (number + index) % 3 / 2


def _is_varied(group: list[Sample]) -> bool:
    return len({sample.score for sample in group}) > 1
