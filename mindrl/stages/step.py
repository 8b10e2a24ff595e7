"""One step's view of the run, and the work on roles that both stages share."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mindrl.algorithms.advantages import Episodes, lambda_returns
from mindrl.algorithms.kl import kl_estimate
from mindrl.data.sample import Sample
from mindrl.errors import InputError
from mindrl.reporting.metrics import Metrics, advantage_metrics, timed
from mindrl.stages.inputs import Inputs
from mindrl.training.checkpoints import RunState
from mindrl.training.role import RoleHandle
from mindrl.training.spec import Outputs

# The column that each output of a role's forward pass becomes.
_COLUMNS = {
    "actor": {"logprobs": "old_logprobs", "entropy": "entropy"},
    "reference": {"logprobs": "reference_logprobs"},
    "critic": {"values": "old_values"},
}
# Yields whenever it has work out on its role's devices.
Job = Iterator[None]


@dataclass
class Step:
    number: int
    inputs: Inputs
    roles: Mapping[str, RoleHandle]
    state: RunState
    metrics: Metrics = field(default_factory=dict)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return timed(self.metrics, name)

    @property
    def kl_in_reward(self) -> bool:
        return "reference" in self.roles and self.inputs.recipe.kl_in_reward

    def kl(self, sample: Sample) -> Tensor:
        policy, reference = (torch.tensor(sample.columns[name]) for name in ("old_logprobs", "reference_logprobs"))
        return kl_estimate(policy, reference, self.inputs.recipe.algorithm.kl_estimator)


def together(*jobs: Job) -> None:
    """Run jobs in turns, so that roles on different devices work at the same time."""
    running = list(jobs)
    while running:
        running = [job for job in running if next(job, job) is not job]


def store_outputs(role: str, samples: Sequence[Sample], outputs: Sequence[Outputs]) -> None:
    for sample, output in zip(samples, outputs, strict=True):
        for name, column in _COLUMNS[role].items():
            sample.columns.setdefault(column, output[name])


def score(step: Step, role: str, samples: Sequence[Sample], when: bool = True) -> Job:
    """Add a role's outputs to the samples that lack them, if the run has that role."""
    lacking = [sample for sample in samples if not set(_COLUMNS[role].values()) <= sample.columns.keys()]
    if when and lacking and role in step.roles:
        wait = step.roles[role].score(lacking)
        yield
        store_outputs(role, lacking, wait())


def _assign(samples: Sequence[Sample], column: str, values: Tensor) -> None:
    for sample, row in zip(samples, values.detach().numpy(), strict=True):
        sample.columns[column] = row[: sample.live_count].astype("float32") if row.ndim else float(row)


def assign_advantages(step: Step, samples: Sequence[Sample]) -> None:
    config, estimator = step.inputs.recipe.algorithm, step.inputs.estimator
    numbers: dict[int | str, int] = {}
    episodes = Episodes(
        scores=torch.tensor([sample.reward for sample in samples], dtype=torch.float64),
        groups=torch.tensor([numbers.setdefault(sample.group, len(numbers)) for sample in samples]),
        lengths=torch.tensor([sample.live_count for sample in samples]),
        penalties=[step.state.kl_coef * step.kl(sample) for sample in samples] if step.kl_in_reward else None,
    )
    if "critic" in step.roles:
        episodes.token_values = [torch.tensor(sample.columns["old_values"]) for sample in samples]
        _assign(samples, "returns", lambda_returns(episodes, config))
    advantages = estimator.load()(episodes, config)
    if not isinstance(advantages, Tensor) or (
        advantages.shape != (len(samples),) and advantages.shape != episodes.mask.shape
    ):
        raise InputError(f"{estimator.name} must return a tensor of one value per sample [N] or per live token [N, T]")
    _assign(samples, "advantages", advantages)
    step.metrics.update(advantage_metrics(samples))
