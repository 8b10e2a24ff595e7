"""A step's first half: the newest weights to the sampler, and samples with their rewards back."""

from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from mindrl.data.sample import Sample, graded
from mindrl.data.saved_rollouts import write_rollouts
from mindrl.reporting.metrics import sample_metrics
from mindrl.reporting.run_folder import RunFolder
from mindrl.stages.experience import Experience, draw_samples, vary_flat_groups
from mindrl.stages.generation import Generator
from mindrl.stages.step import Step


class Rollouts:
    def __init__(self, generator: Generator, folder: RunFolder, data_position: int) -> None:
        self.generator, self.folder, self.recipe = generator, folder, generator.inputs.recipe
        self.experience = Experience(generator, data_position)
        self.latest: list[Sample] = []

    def sync_weights(self, step: Step) -> None:
        engine = self.generator.engine
        is_due = (step.number - 1) % self.recipe.rollout.sync.interval == 0 or engine.sampler is engine.actor
        if not self.recipe.replays:
            version = step.state.actor_version if is_due or engine.version is None else engine.version
            self.generator.load_weights(version, step.metrics)

    def _draw(self, step: Step) -> list[Sample]:
        samples = draw_samples(self.experience, step.number, step.metrics)
        with step.phase("sync"):
            self.generator.engine.sleep()
        if self.recipe.rollout.lags:
            oldest = min(int(np.min(sample.weight_versions)) for sample in samples)  # type: ignore[arg-type]
            step.metrics["rollout/lag"] = step.state.actor_version - oldest
        return samples

    def sample_and_reward(self, step: Step) -> list[Sample]:
        """The samples to train on. `latest` also has those that a verifier failed to grade."""
        if step.inputs.replay:
            self.latest = step.inputs.replay.samples(step.number)
            step.metrics.update(sample_metrics(self.latest))
        else:
            self.latest = self._draw(step)
        if self.recipe.reward.vary_flat_groups:
            vary_flat_groups(self.latest)
        return graded(self.latest)

    def save(self, step: Step) -> Path:
        path = self.folder.rollouts_file(step.number)
        write_rollouts(path, step.number, self.latest, step.inputs.hide_secrets)
        return path

    def sampling_ahead(self) -> AbstractContextManager[None]:
        """With `max_staleness`, later steps' samples are drawn while the block runs."""
        return self.generator.scheduler.in_background()
