"""What each stage declares. The loop, checkpoints, the planner and rehearsals go by this, and never by its name.

Code is named as `module:function`, so that a recipe can be checked and planned without importing torch.
"""

from dataclasses import dataclass
from typing import Literal

from mindrl.roles import Role

StageName = Literal["ray_grpo", "ray_ppo"]


@dataclass(frozen=True)
class Batches:
    """Where a stage's samples come from."""

    # A class with the members of `mindrl.stages.loop.BatchSource`.
    source: str
    # Whether the policy generates them, so that the run needs prompts, a sampler and rewards.
    are_rollouts: bool


@dataclass(frozen=True)
class Stage:
    """A training algorithm's declaration: the roles that it loads, where its samples come from, and its step."""

    # The reference is loaded only if `algorithm.kl_coef` is above 0, and the reward model only if it has a path.
    roles: tuple[Role, ...]
    batches: Batches
    # A function of a `Step` and the source of batches. It makes the step's updates, and adds to its metrics.
    step: str
    # For the progress bar and the summary at the end.
    headline_metric: str


ROLLOUTS = Batches("mindrl.stages.rollouts:Rollouts", are_rollouts=True)

STAGES: dict[StageName, Stage] = {
    "ray_grpo": Stage(
        roles=(Role.ACTOR, Role.REFERENCE, Role.REWARD_MODEL),
        batches=ROLLOUTS,
        step="mindrl.stages.ray_grpo:train_step",
        headline_metric="reward/mean",
    ),
    "ray_ppo": Stage(
        roles=(Role.ACTOR, Role.REFERENCE, Role.CRITIC, Role.REWARD_MODEL),
        batches=ROLLOUTS,
        step="mindrl.stages.ray_ppo:train_step",
        headline_metric="reward/mean",
    ),
}
