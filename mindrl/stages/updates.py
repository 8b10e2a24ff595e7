"""A step's optimizer updates of the actor and the critic."""

import logging
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from mindrl.algorithms.aggregation import token_weights
from mindrl.algorithms.kl import adapted_kl_coef
from mindrl.algorithms.names import POLICY_LOSSES
from mindrl.algorithms.objectives import PolicyObjective, ValueObjective
from mindrl.algorithms.schedules import learning_rate
from mindrl.data.sample import Sample
from mindrl.errors import RunError
from mindrl.reporting.metrics import by_group, policy_metrics, token_mean
from mindrl.stages.step import Job, Step, score, store_outputs
from mindrl.training.spec import UpdateResult

log = logging.getLogger("mindrl")


class NonFiniteUpdate(RunError):
    pass


def _mini_batches(
    samples: Sequence[Sample], count: int, aggregation: str, horizon: int | None
) -> list[list[tuple[Sample, float]]]:
    """Consecutive samples, each with the weight of its tokens in its update's loss."""
    batches = [[samples[index] for index in part] for part in np.array_split(np.arange(len(samples)), count)]
    weights = [token_weights([sample.live_count for sample in batch], aggregation, horizon) for batch in batches]
    return [list(zip(*pair, strict=True)) for pair in zip(batches, weights, strict=True)]


def _for_engine(batch: Sequence[tuple[Sample, float]], columns: Sequence[str]) -> list[Sample]:
    return [
        sample.for_engine({"weights": weight, **{name: sample.columns[name] for name in columns}})
        for sample, weight in batch
    ]


class _Updates:
    """The rates and the results of one role's updates in one step."""

    def __init__(self, step: Step, role: str, count: int, idle_steps: int = 0) -> None:
        self.step, self.role, self.count, self.idle_steps = step, role, count, idle_steps
        self.results: list[UpdateResult] = []

    def next_rate(self) -> float:
        update = (self.step.number - 1 - self.idle_steps) * self.count + len(self.results)
        steps = (self.step.inputs.recipe.run.steps or 0) - self.idle_steps
        rate = learning_rate(self.step.inputs.roles[self.role].optimizer, update, self.count, steps)
        self.step.metrics.setdefault(f"{self.role}/lr", rate)
        return rate

    def add(self, result: UpdateResult) -> UpdateResult:
        if result.outcome == "overflow":
            log.warning(
                "step %d: the %s's gradient overflowed float16, so that update was skipped", self.step.number, self.role
            )
        elif result.outcome != "applied":
            raise NonFiniteUpdate(
                f"step {self.step.number}: the {self.role} has a {result.outcome}, which was not applied"
            )
        self.step.state.roles[self.role]["applied_updates"] += result.outcome == "applied"
        self.results.append(result)
        return result

    def mean(self, statistic: str) -> float:
        return fmean(result.statistics.get(statistic, 0.0) for result in self.results)

    def mean_grad_norm(self) -> float:
        return fmean([result.grad_norm for result in self.results if result.outcome == "applied"] or [float("nan")])


def update_actor(step: Step, samples: Sequence[Sample], idle_steps: int = 0) -> Job:
    """The actor learns nothing in its first `idle_steps` steps."""
    recipe, actor = step.inputs.recipe, step.roles["actor"]
    config, moe = recipe.algorithm, recipe.actor.moe
    kl_coef = 0.0 if step.kl_in_reward else step.state.kl_coef
    importance = config.importance.model_copy(update={"correction": recipe.correction})
    objective = PolicyObjective(config.model_copy(update={"importance": importance}), step.inputs.policy_loss, kl_coef)
    columns = ["advantages", *["reference_logprobs"] * bool(kl_coef)]
    if importance.correction != "none":
        columns.append("sampler_logprobs")
        for sample in samples:
            assert sample.sampler_logprobs is not None
            sample.columns["sampler_logprobs"] = sample.live(sample.sampler_logprobs)

    # A sample with no advantage and no other loss term adds nothing but its share of the denominators.
    other_terms = kl_coef or config.entropy_coef or moe.balance_loss_coef or config.policy_loss not in POLICY_LOSSES
    horizon = config.horizon or recipe.rollout.max_new_tokens
    batches = [
        [(s, weight) for s, weight in batch if s.live_count and (other_terms or np.any(s.columns["advantages"]))]
        for batch in _mini_batches(samples, config.updates_per_step, config.loss_aggregation, horizon)
        if step.number > idle_steps
    ]
    # The first update gives its own samples' old log-probs. If nothing is trained, one group is scored for the metrics.
    later = [sample for batch in batches[1:] for sample, _ in batch]
    yield from score(step, "actor", later if any(batches) else by_group(samples)[0])

    updates = _Updates(step, "actor", len(batches) * config.epochs, idle_steps)
    for index, batch in enumerate(batches * config.epochs):
        wait = actor.update(
            _for_engine(batch, columns + ["old_logprobs"] * (index > 0)), objective, updates.next_rate()
        )
        yield
        store_outputs("actor", [sample for sample, _ in batch], updates.add(wait()).outputs)

    if batches:
        trained = [sample for batch in batches for sample, _ in batch]
        tokens_per_update = sum(sample.live_count for sample in trained) / len(batches)
        step.metrics["actor/loss"], step.metrics["actor/policy_loss"] = (
            updates.mean("loss"),
            updates.mean("policy_loss"),
        )
        step.metrics["actor/grad_norm"] = updates.mean_grad_norm()
        step.metrics["actor/clip_fraction"] = updates.mean("clipped_tokens") / (tokens_per_update or 1)
        step.metrics["actor/skipped_samples"] = len(samples) - len(trained)
    step.metrics.update(policy_metrics(samples))


def update_critic(step: Step, samples: Sequence[Sample]) -> Job:
    config, settings = step.inputs.recipe.algorithm, step.inputs.recipe.critic
    batches = _mini_batches(samples, settings.updates_per_step or config.updates_per_step, "token-mean", None)
    batches *= settings.epochs or config.epochs
    updates, objective = _Updates(step, "critic", len(batches)), ValueObjective(settings.value_clip)
    for batch in batches:
        wait = step.roles["critic"].update(
            _for_engine(batch, ["old_values", "returns"]), objective, updates.next_rate()
        )
        yield
        updates.add(wait())
    step.metrics["critic/vf_loss"], step.metrics["critic/grad_norm"] = updates.mean("loss"), updates.mean_grad_norm()
    step.metrics["critic/value"] = token_mean([sample.columns["old_values"] for sample in samples])
    step.metrics["critic/return"] = token_mean([sample.columns["returns"] for sample in samples])


def control_kl(step: Step, samples: Sequence[Sample]) -> None:
    """Report the KL of the weights that drew the samples, and move an adaptive coefficient."""
    config = step.inputs.recipe.algorithm
    if "reference" in step.roles:
        kl = token_mean(step.kl(sample).numpy() for sample in samples if "old_logprobs" in sample.columns)
        step.metrics.update({"actor/kl": kl, "actor/kl_coef": step.state.kl_coef})
        if config.kl_target:
            step.state.kl_coef = adapted_kl_coef(
                step.state.kl_coef, kl, config.kl_target, config.kl_horizon, len(samples)
            )
