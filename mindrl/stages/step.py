"""What a stage's `train_step` is given."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from mindrl.checkpoints.state import RunState
from mindrl.cluster.role_handle import RoleHandle
from mindrl.config.schema import Recipe
from mindrl.inputs.inputs import Inputs
from mindrl.reporting.metrics import Metrics, timed
from mindrl.roles import Role


@dataclass
class Step:
    # The first is 1.
    number: int
    inputs: Inputs
    roles: Mapping[Role, RoleHandle]
    # What lasts from step to step, and is saved in checkpoints.
    state: RunState
    # The step's line of metrics.jsonl, as far as it has got.
    metrics: Metrics = field(default_factory=dict)

    @property
    def recipe(self) -> Recipe:
        return self.inputs.recipe

    @property
    def kl_in_reward(self) -> bool:
        """Whether there is a KL penalty, and it is subtracted from the reward in place of being added to the loss."""
        return Role.REFERENCE in self.roles and self.recipe.kl_in_reward

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Add the block's seconds to the metric `time/<name>`."""
        return timed(self.metrics, name)
