"""From a step's rewards to its advantages. The estimators themselves are in `mindrl.algorithms.advantages`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mindrl.algorithms.advantages import Episodes, lambda_returns
from mindrl.data.sample import Sample
from mindrl.errors import InputError
from mindrl.reporting.metrics import advantage_metrics
from mindrl.roles import Role
from mindrl.stages.kl_control import token_kl
from mindrl.stages.step import Step


def _store(samples: Sequence[Sample], column: str, values: Tensor) -> None:
    """`values` is [samples], or [samples, tokens] with padding."""
    for sample, row in zip(samples, values.detach().numpy(), strict=True):
        sample.columns[column] = row[: sample.live_count].astype("float32") if row.ndim else float(row)


def compute_advantages(step: Step, samples: Sequence[Sample]) -> None:
    """Add the column `advantages`, which is one number or [live tokens]; and with a critic, its `returns`."""
    config, estimator = step.recipe.algorithm, step.inputs.algorithm.estimator
    groups = list(dict.fromkeys(sample.group for sample in samples))
    number_of_group = {group: number for number, group in enumerate(groups)}
    episodes = Episodes(
        scores=torch.tensor([sample.reward for sample in samples], dtype=torch.float64),
        groups=torch.tensor([number_of_group[sample.group] for sample in samples]),
        lengths=torch.tensor([sample.live_count for sample in samples]),
        penalties=[step.state.kl_coef * token_kl(step, sample) for sample in samples] if step.kl_in_reward else None,
    )
    if Role.CRITIC in step.roles:
        episodes.token_values = [torch.tensor(sample.columns["old_values"]) for sample in samples]
        _store(samples, "returns", lambda_returns(episodes, config))
    advantages = estimator.load()(episodes, config)
    # The padded mask is built only if it is asked for, which an estimator with one value a sample avoids.
    if not isinstance(advantages, Tensor) or (
        advantages.shape != (len(samples),) and advantages.shape != episodes.mask.shape
    ):
        raise InputError(f"{estimator.name} must return a tensor of one value per sample [N] or per live token [N, T]")
    _store(samples, "advantages", advantages)
    step.metrics.update(advantage_metrics(samples))
