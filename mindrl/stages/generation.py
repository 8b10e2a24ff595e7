"""Prompts to scored samples, for training and for evaluation."""

import os
from collections.abc import Mapping, Sequence
from itertools import count

import numpy as np

from mindrl.cluster.interface import Cluster
from mindrl.config.schema import Evaluation, Rollout
from mindrl.data.sample import Prompt, Sample
from mindrl.reporting.metrics import Metrics, timed
from mindrl.rewards.scorer import Verdicts
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.episode import Episode
from mindrl.rollout.requests import SamplingSettings
from mindrl.rollout.scheduler import Scheduler
from mindrl.rollout.turns import Turns
from mindrl.stages.agreement import probe
from mindrl.stages.inputs import Inputs
from mindrl.training.role import RoleHandle


def reward_model_scores(model: RoleHandle, samples: Sequence[Sample]) -> list[float]:
    """The head's value at the last token that is not padding, as transformers takes it."""
    padding = model.spec.model.shape.padding_id
    queries = []
    for sample in samples:
        kept = np.flatnonzero(sample.response_ids != padding)
        length = int(kept[-1]) + 1 if len(kept) else 0
        # A value belongs to the position before a target, so one more token stands as that target.
        response = np.append(sample.response_ids[:length], 0).astype(np.int32)
        queries.append(Sample(sample.group, sample.prompt_ids, response, loss_mask=np.arange(length + 1) == length))
    return [float(outputs["values"][0]) for outputs in model.score(queries)()]


def _turns(inputs: Inputs) -> Turns | None:
    if not inputs.environment:
        return None
    os.chdir(inputs.environment_folder)
    recipe = inputs.recipe
    return Turns(inputs.environment, recipe.rollout.environment, inputs.tokenizer, recipe.data, inputs.hide_secrets)


class Generator:
    def __init__(self, inputs: Inputs, roles: Mapping[str, RoleHandle], cluster: Cluster) -> None:
        self.inputs, self.actor, self.reward_model = inputs, roles["actor"], roles.get("reward_model")
        self.config = inputs.recipe.rollout
        self.engine = RolloutEngine(self.config, self.actor, roles.get("sampler"), cluster)
        self.scheduler = Scheduler(self.engine, _turns(inputs), self._start_scoring)
        self.roles = roles
        self.scoring: dict[Episode, tuple[Sample, Verdicts]] = {}
        self.tickets, self.syncs = count(), 0

    def load_weights(self, version: int, metrics: Metrics) -> None:
        """Bring the engine to the actor's weights, and prove that they arrived."""
        is_sync = version != self.engine.version and self.engine.sampler is not self.actor
        with timed(metrics, "sync"):
            if self.engine.asleep:
                self._empty_other_caches()
            self.scheduler.load_weights(version)
        interval = self.config.agreement.probe_interval
        if is_sync and (not self.syncs or (interval and self.syncs % interval == 0)):
            with timed(metrics, "probe"):
                metrics["rollout/probe_error"] = probe(self.engine, self.inputs)
        self.syncs += is_sync

    def _empty_other_caches(self) -> None:
        """A role of another layout is another process on the same devices, and its cached blocks are in the way."""
        others = {id(role.workers): role.workers for role in self.roles.values()}
        del others[id(self.engine.sampler.workers)]
        for call in [workers.submit(None, "free_memory", [()] * workers.size) for workers in others.values()]:
            call.result()

    def settings(self, max_new_tokens: int | None, filters: Rollout | Evaluation | None) -> SamplingSettings:
        """Greedy, without `filters`."""
        chosen = {key: getattr(filters, key) for key in ("temperature", "top_k", "top_p", "min_p") if filters}
        return SamplingSettings(
            max_new_tokens=max_new_tokens or self.config.max_new_tokens or 0,
            stop_ids=frozenset(self.inputs.tokenizer.stop_ids),
            **(chosen or {"temperature": 0.0}),
        )

    def launch(
        self, prompts: Mapping[int, Prompt], count: int, settings: SamplingSettings, seed: tuple[int, ...]
    ) -> list[Episode]:
        """`count` episodes of each prompt, in order."""
        episodes = [
            Episode(prompt, group, position, settings, (*seed, group), ticket, self.inputs.sampling_context)
            for (group, prompt), ticket in zip(prompts.items(), self.tickets, strict=False)
            for position in range(count)
        ]
        self.scheduler.launch(episodes)
        return episodes

    def _start_scoring(self, episode: Episode) -> None:
        """Verifiers work on the first samples while the rest are being drawn. They see the last turn alone."""
        sample, tokenizer = episode.sample(), self.inputs.tokenizer
        sample.text = tokenizer.decode(episode.last_turn)
        in_thinking = tokenizer.ends_in_thinking(episode.before_last_turn)
        self.scoring[episode] = sample, self.inputs.scorer.submit(sample, episode.settings.max_new_tokens, in_thinking)
        if episode.turns > 1:
            sample.text = tokenizer.decode(sample.response_ids)

    def finish(self, episodes: Sequence[Episode], metrics: Metrics) -> list[Sample]:
        with timed(metrics, "rollout"):
            self.scheduler.finish(episodes)
        samples, verdicts = zip(*map(self.scoring.pop, episodes), strict=True)
        with timed(metrics, "reward"):
            if self.reward_model and self.engine.sampler is self.actor:
                self.engine.release()  # it may need the sampler's memory
            model_scores = reward_model_scores(self.reward_model, samples) if self.reward_model else None
            self.inputs.scorer.finish(samples, verdicts, model_scores)
        for sample, episode in zip(samples, episodes, strict=True) if self.inputs.environment else ():
            sample.score += episode.reward
            sample.details.update({"environment/score": episode.reward, "environment/turns": episode.turns})
        return list(samples)

    def generate(
        self, prompts: Mapping[int, Prompt], count: int, settings: SamplingSettings, seed: tuple[int, ...]
    ) -> list[Sample]:
        return self.finish(self.launch(prompts, count, settings, seed), {})
