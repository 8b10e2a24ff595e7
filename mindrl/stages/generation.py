"""Prompts to scored samples, for training and for evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np

from mindrl.config.schema import Evaluation, Rollout
from mindrl.data.sample import Prompt, Sample
from mindrl.reporting.metrics import Metrics, timed
from mindrl.rollout.native import NativeEngine
from mindrl.rollout.requests import Request, RolloutEngine, SamplingSettings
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


class Generator:
    def __init__(self, inputs: Inputs, roles: Mapping[str, RoleHandle]) -> None:
        self.inputs, self.reward_model = inputs, roles.get("reward_model")
        self.engine: RolloutEngine = NativeEngine(roles["actor"], roles.get("sampler"))

    def settings(self, max_new_tokens: int | None, filters: Rollout | Evaluation | None) -> SamplingSettings:
        """Greedy, without `filters`."""
        rollout = self.inputs.recipe.rollout
        chosen = {key: getattr(filters, key) for key in ("temperature", "top_k", "top_p", "min_p") if filters}
        return SamplingSettings(
            max_new_tokens=max_new_tokens or rollout.max_new_tokens or 0,
            stop_ids=frozenset(self.inputs.tokenizer.stop_ids | set(rollout.stop_token_ids)),
            max_sequences=rollout.max_sequences,
            **(chosen or {"temperature": 0.0}),
        )

    def generate(
        self,
        prompts: Mapping[int, Prompt],
        count: int,
        settings: SamplingSettings,
        seed: tuple[int, ...],
        metrics: Metrics,
    ) -> list[Sample]:
        """`count` samples of each prompt, in order. Verifiers work on the first while the rest are being drawn."""
        scorer, collected = self.inputs.scorer, {}
        with timed(metrics, "rollout"):
            self.engine.submit([Request(group, p.ids, count, (*seed, group)) for group, p in prompts.items()], settings)
            while responses := self.engine.collect():
                for response in responses:
                    prompt = prompts[response.group]
                    sample = Sample(response.group, prompt.ids, response.ids, response.finish, prompt=prompt)
                    sample.sampler_logprobs, sample.text = response.logprobs, self.inputs.tokenizer.decode(response.ids)
                    sample.weight_versions = np.full(len(response.ids), self.engine.version, dtype=np.int32)
                    collected[response.group, response.position] = (
                        sample,
                        scorer.submit(sample, settings.max_new_tokens),
                    )
        samples, verdicts = zip(
            *(collected[group, position] for group in prompts for position in range(count)), strict=True
        )
        with timed(metrics, "reward"):
            scorer.finish(
                samples, verdicts, reward_model_scores(self.reward_model, samples) if self.reward_model else None
            )
        return list(samples)
