"""A step's samples and their rewards: drawn, or replayed."""

import logging
from collections import deque

from mindrl.data.prompt_stream import PromptStream
from mindrl.data.prompts import LazyPrompts
from mindrl.data.sample import Sample, graded
from mindrl.reporting.metrics import Metrics, by_group, sample_metrics
from mindrl.rewards.scorer import shaped_reward
from mindrl.rollout.episode import Episode
from mindrl.stages.generation import Generator

log = logging.getLogger("mindrl")


class Experience:
    """Training prompts in rounds, of which `max_staleness` are launched ahead. Rounds are used in their order."""

    def __init__(self, generator: Generator, position: int) -> None:
        self.generator, self.recipe = generator, generator.inputs.recipe
        self.prompts = PromptStream(generator.inputs.train_prompts, self.recipe.data.shuffle, self.recipe.run.seed)
        # Where a resumed run goes on: what was launched beyond it is drawn again.
        self.prompts.position = self.position = position
        # Each round's episodes, and the position after it.
        self.launched: deque[tuple[list[Episode], int]] = deque()

    def next_round(self, step: int, metrics: Metrics) -> list[Sample]:
        rollout, run, generator = self.recipe.rollout, self.recipe.run, self.generator
        while len(self.launched) <= min(rollout.max_staleness, (run.steps or 0) - step):
            prompts, seed = self.prompts.take(rollout.prompts_per_step), (run.seed, step + len(self.launched))
            episodes = generator.launch(prompts, rollout.samples_per_prompt, generator.settings(None, rollout), seed)
            self.launched.append((episodes, self.prompts.position))
            if isinstance(self.prompts.prompts, LazyPrompts):
                metrics["data/overlong_prompts"] = metrics.get("data/overlong_prompts", 0) + self.prompts.overlong
                metrics["data/missing_answers"] = metrics.get("data/missing_answers", 0) + self.prompts.unanswered
        episodes, self.position = self.launched.popleft()
        return generator.finish(episodes, metrics)


def draw_samples(experience: Experience, step: int, metrics: Metrics) -> list[Sample]:
    """With dynamic sampling, groups of equal scores give way to new prompts. Metrics cover all that were drawn."""
    recipe = experience.recipe
    wanted, rounds = recipe.rollout.prompts_per_step, recipe.algorithm.dynamic_sampling_rounds
    drawn: list[Sample] = []
    for _ in range(rounds):
        drawn += experience.next_round(step, metrics)
        groups = by_group(drawn)
        varied = sum(map(_is_varied, groups))
        if varied >= wanted:
            break
    for sample in drawn:
        sample.reward = shaped_reward(sample, recipe.reward, recipe.rollout.max_new_tokens or 0)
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
    for number, group in enumerate(by_group(graded(samples))):
        if len({sample.reward for sample in group}) == 1:
            for index, sample in enumerate(group):
                sample.reward += (number + index) % 3 / 2


def _is_varied(group: list[Sample]) -> bool:
    return len({sample.score for sample in graded(group)}) > 1
