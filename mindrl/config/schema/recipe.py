"""All sections together, and what follows from several of them."""

from typing import Literal

from pydantic import PrivateAttr, model_validator

from mindrl.config.provenance import Provenance
from mindrl.config.schema.algorithm import Algorithm
from mindrl.config.schema.base import (
    Section,
)
from mindrl.config.schema.data import Data
from mindrl.config.schema.roles import Critic, OtherModelRole, Role
from mindrl.config.schema.rollout import Rollout
from mindrl.config.schema.running import Cluster, Kernels, Run
from mindrl.config.schema.task import Evaluation, Model, Reward


class Recipe(Section):
    stage: Literal["ray_grpo", "ray_ppo"] = "ray_grpo"
    """The training loop. `ray_ppo` has a critic."""
    model: Model
    data: Data = Data()
    rollout: Rollout = Rollout()
    reward: Reward = Reward()
    algorithm: Algorithm = Algorithm()
    actor: Role = Role()
    reference: OtherModelRole = OtherModelRole()
    critic: Critic = Critic()
    reward_model: OtherModelRole = OtherModelRole()
    eval: Evaluation = Evaluation()
    kernels: Kernels = Kernels()
    cluster: Cluster = Cluster()
    run: Run = Run()
    _provenance: Provenance = PrivateAttr(default_factory=Provenance)

    @model_validator(mode="after")
    def _fill_in(self) -> "Recipe":
        for role in (self.reference, self.critic, self.reward_model):
            if role.devices is None and "parallel" not in role.model_fields_set:
                role.parallel = self.actor.parallel
            if "backend" not in role.model_fields_set:
                role.backend = self.actor.backend
        return self

    @property
    def provenance(self) -> Provenance:
        return self._provenance

    @property
    def samples_per_step(self) -> int:
        return self.rollout.prompts_per_step * self.rollout.samples_per_prompt

    @property
    def sampler(self) -> Role:
        backend = "megatron" if self.rollout.uses_server else self.actor.backend
        return Role(backend=backend, devices=self.rollout.devices, parallel=self.rollout.parallel)

    @property
    def reference_is_base(self) -> bool:
        """Whether the actor serves as the reference, with its adapters off."""
        return self.actor.lora.is_on and not (self.reference.path or self.reference.devices or self.reference.config)

    @property
    def estimator(self) -> str:
        name = self.algorithm.advantage_estimator
        return name if name != "auto" else "gae" if self.stage == "ray_ppo" else "grpo"

    @property
    def correction(self) -> str:
        chosen = self.algorithm.importance.correction
        return chosen if chosen != "auto" else "truncate" if self.rollout.lags else "none"

    @property
    def kl_in_reward(self) -> bool:
        if self.algorithm.kl_in == "auto":
            return self.stage == "ray_ppo" or self.estimator == "reinforce++"
        return self.algorithm.kl_in == "reward"

    @property
    def replays(self) -> bool:
        return self.rollout.engine == "replay"

    @property
    def eval_sets(self) -> dict[str, str | list[str]]:
        """By name; a lone set has the empty name."""
        if self.data.eval is None and self.data.train and any((self.data.split or [])[1:2]):
            return {"": self.data.train}
        return {"": self.data.eval} if isinstance(self.data.eval, str | list) else self.data.eval or {}

    @property
    def samples_natively(self) -> bool:
        return not self.rollout.uses_server and (not self.replays or bool(self.eval_sets))

    def roles(self, training: bool = True) -> dict[str, Role]:
        """The roles that hold a model in this run."""
        roles: dict[str, Role] = {"actor": self.actor}
        if training and self.algorithm.kl_coef > 0 and not self.reference_is_base:
            roles["reference"] = self.reference
        if training and self.stage == "ray_ppo":
            roles["critic"] = self.critic
        if self.reward_model.path and not (self.replays and not self.eval_sets):
            roles["reward_model"] = self.reward_model
        if (training or self.rollout.uses_server) and self.rollout.devices and not self.replays:
            roles["sampler"] = self.sampler
        return roles
