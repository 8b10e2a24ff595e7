"""Everything that a run reads, found and checked before any weights are loaded."""

import hashlib
from contextlib import ExitStack, closing
from pathlib import Path

from checkpoint_convert.model_config import ModelConfig, parse_model_config, read_model_config
from checkpoint_convert.model_files import find_model
from mindrl.algorithms.names import ESTIMATORS, POLICY_LOSSES
from mindrl.config.loading import refuse
from mindrl.config.placement import model_problems
from mindrl.config.schema import Recipe
from mindrl.data.prompt_stream import check_lengths
from mindrl.data.rows import read_rows
from mindrl.data.sample import Prompt
from mindrl.data.tokenizer import Tokenizer, has_tokenizer
from mindrl.errors import InputError
from mindrl.rewards.names import VERIFIERS
from mindrl.rewards.pool import VerifierPool
from mindrl.rewards.scorer import Scorer
from mindrl.rollout.replay import Replay
from mindrl.training.freezing import freeze_problems
from mindrl.training.spec import Weights
from mindrl.user_code import find_function


def _with_scalar_head(model: ModelConfig) -> ModelConfig:
    architectures = [f"{model.family.class_prefix}ForSequenceClassification"]
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return parse_model_config({**model.fields, "architectures": architectures, **labels})


class Inputs:
    """Each part is read in the order of its cost, so that a mistake shows as early as it can."""

    def __init__(self, recipe: Recipe, training: bool, stack: ExitStack) -> None:
        self.recipe, self.roles = recipe, recipe.roles(training)
        self.estimator = find_function("algorithm.advantage_estimator", recipe.estimator, ESTIMATORS)
        self.policy_loss = find_function("algorithm.policy_loss", recipe.algorithm.policy_loss, POLICY_LOSSES)
        self.estimator.load()
        self.policy_loss.load()
        self.draws = training and not recipe.replays
        self.train_rows = read_rows(recipe.data.train or "", recipe.data) if self.draws else []
        self.eval_rows = {
            name: read_rows(path, recipe.data)[: recipe.eval.max_prompts] for name, path in recipe.eval_sets.items()
        }
        self.generates = bool(self.train_rows or self.eval_rows)
        verifiers = [find_function("reward.verifiers", entry.name, VERIFIERS) for entry in recipe.reward.verifiers]
        pool = (
            stack.enter_context(closing(VerifierPool(verifiers, recipe.reward)))
            if verifiers and self.generates
            else None
        )
        self.scorer = Scorer(recipe.reward, pool)

    def read_models(self) -> None:
        """Fetch the models' small files, and check each role's layout against its model."""
        recipe = self.recipe
        self.folders: dict[str, Path] = {}
        self.weights: dict[str, Weights] = {}
        self.models: dict[str, ModelConfig] = {}
        for name, role in self.roles.items():
            location = getattr(role, "path", None) or recipe.model.path
            self.folders[name] = folder = find_model(location, weights=False)
            scaling = recipe.model.rope_scaling if name == "reference" or location == recipe.model.path else None
            stored = read_model_config(folder, scaling)
            self.weights[name] = Weights(location, stored)
            self.models[name] = (
                _with_scalar_head(stored) if name == "critic" and not stored.shape.scalar_head else stored
            )
        refuse(
            "the recipe does not fit the model", [problem for name in self.roles for problem in self._problems(name)]
        )
        self.context = min(model.shape.context for model in self.models.values())

    def _problems(self, name: str) -> list[str]:
        role, model, policy = self.roles[name], self.models[name], self.models["actor"].shape
        found = model_problems(name, role, model.shape)
        if name in ("actor", "critic"):
            found += freeze_problems(f"{name}.freeze", role.freeze, model)
        if model.shape.scalar_head != (name in ("critic", "reward_model")):
            wanted = "ForSequenceClassification" if name == "reward_model" else "ForCausalLM"
            found.append(f"the {name} needs a {wanted} model, which {self.weights[name].location} is not")
        if name == "reference" and model.shape.vocab_size < policy.vocab_size:
            found.append("reference.path has a smaller vocabulary than model.path")
        return found

    def read_prompts(self) -> None:
        recipe, self.replay = self.recipe, None
        self.train_prompts: list[Prompt] = []
        self.eval_prompts: dict[str, list[Prompt]] = {}
        if self.generates:
            self.tokenizer = Tokenizer(self.folders["actor"], recipe.model.trust_remote_code)
            self._check_vocabularies()
        if self.draws:
            self.train_prompts = self._prompts(
                self.train_rows, recipe.data.max_prompt_tokens, recipe.rollout.max_new_tokens
            )
        elif recipe.replays and recipe.rollout.path:
            self.replay = Replay(Path(recipe.rollout.path).expanduser(), self.models["actor"].shape)
        for name, rows in self.eval_rows.items():
            limit = recipe.eval.max_prompt_tokens or recipe.data.max_prompt_tokens
            self.eval_prompts[name] = self._prompts(
                rows, limit, recipe.eval.max_new_tokens or recipe.rollout.max_new_tokens
            )

    def _prompts(self, rows: list, limit: int | None, new_tokens: int | None) -> list[Prompt]:
        prompts = self.tokenizer.prompts(rows, self.recipe.data)
        check_lengths(prompts, limit, new_tokens or 0, self.context)
        vocab_size = min(model.shape.vocab_size for model in self.models.values())
        if outside := next((prompt for prompt in prompts if prompt.ids.max() >= vocab_size), None):
            raise InputError(
                f"{outside.origin}: the tokenizer gives an id outside the model's vocabulary of {vocab_size}"
            )
        self.scorer.check(prompts, "reward_model" in self.roles)
        return prompts

    def _check_vocabularies(self) -> None:
        """Token ids go from role to role untouched, so they must mean the same to each."""
        others = {folder: name for name, folder in self.folders.items() if folder != self.folders["actor"]}
        for folder, name in others.items():
            if has_tokenizer(folder):
                theirs = Tokenizer(folder, self.recipe.model.trust_remote_code).inner.get_vocab()
                if not self.tokenizer.inner.get_vocab().items() <= theirs.items():
                    raise InputError(f"{name}.path has another tokenizer than model.path; all roles must share one")

    def fingerprint(self) -> str | None:
        """Of the training prompts and their order."""
        digest = hashlib.sha256()
        for row in self.train_rows:
            digest.update(ascii(row.prompt).encode())
        return digest.hexdigest() if self.draws else None
