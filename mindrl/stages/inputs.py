"""Everything that a run reads, found and checked before any weights are loaded."""

import hashlib
import inspect
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_convert.files.checksums import check_small_files
from checkpoint_convert.formats.megatron_folder import iteration_folder
from checkpoint_convert.formats.stored_head import StoredHead, stored_head
from checkpoint_convert.layout import Layout
from checkpoint_convert.model_config import ModelConfig, read_json
from checkpoint_convert.model_files import declared_stop_ids, eos_ids, find_model
from checkpoint_convert.weights import SCALAR_BIAS_FIELD
from mindrl.algorithms.names import ESTIMATORS, POLICY_LOSSES
from mindrl.config.loading import refuse
from mindrl.config.models import model_location, parse_role_model, role_adapters, stated_fields, with_head
from mindrl.config.schema import EnvironmentSettings, Recipe
from mindrl.config.secrets import Secrets
from mindrl.data.preview import log_preview
from mindrl.data.prompts import LazyPrompts, PromptMaker, checked_at_the_start
from mindrl.data.rows import Rows, read_rows
from mindrl.data.sample import Prompt
from mindrl.data.tokenizer import Tokenizer, has_tokenizer
from mindrl.environments.interface import ENVIRONMENTS
from mindrl.errors import InputError
from mindrl.planning.checks import fit_problems
from mindrl.rewards.key_check import check_keys
from mindrl.rewards.names import VERIFIERS
from mindrl.rewards.pool import VerifierPool
from mindrl.rewards.scorer import Scorer
from mindrl.rollout.replay import Replay
from mindrl.stages.merged_exports import refuse_adapter_twice
from mindrl.training.spec import Weights
from mindrl.user_code import find_function


def _stored_model(recipe: Recipe, role: str, folder: Path) -> ModelConfig:
    """The model in a role's folder, by the recipe's description of it or else by its own."""
    stated, path = stated_fields(recipe, role), folder / "config.json"
    fields = read_json(path) if path.exists() or not stated else None
    # Only the weights tell what head a bare checkpoint has, or that a scalar head has a bias.
    looks = fields is None or role in ("critic", "reward_model")
    head = stored_head(folder) if looks else StoredHead(scalar=False, bias=False)
    declared = any(config.get(SCALAR_BIAS_FIELD) for config in (fields, stated) if config)
    bias = {SCALAR_BIAS_FIELD: True} if head.bias or declared else {}
    own = None if fields is None else parse_role_model(recipe, role, fields | bias, path)
    if own and not stated:
        return own
    scalar = own.shape.scalar_head if own else head.scalar if iteration_folder(folder) else role == "reward_model"
    model = with_head(parse_role_model(recipe, role, {**(stated or {}), **bias}, "the recipe's model"), scalar)
    if own and own.tensor_shapes != model.tensor_shapes:
        key = f"{role}.config" if getattr(getattr(recipe, role, None), "config", None) else "model.config"
        raise InputError(f"the recipe describes another model than {path} does; correct it, or pass {key}=null")
    return model


def _environment_class(config: EnvironmentSettings) -> Callable[..., Any] | None:
    if not config.name:
        return None
    kind = find_function("rollout.environment.name", config.name, ENVIRONMENTS).load()
    if not (hasattr(kind, "reset") and hasattr(kind, "step")):
        raise InputError(f"rollout.environment.name: {config.name} is not a class with reset and step")
    try:
        inspect.signature(kind).bind(**config.options)
    except TypeError as error:
        raise InputError(f"rollout.environment.options do not fit {config.name}: {error}") from None
    return kind


class Inputs:
    """Each part is read in the order of its cost, so that a mistake shows as early as it can."""

    def __init__(self, recipe: Recipe, training: bool, stack: ExitStack) -> None:
        self.recipe, self.training, self.roles = recipe, training, recipe.roles(training)
        self.hide_secrets = Secrets(recipe).hidden
        # For a chat template that prints it. A resumed run keeps the date on which it began.
        self.date = datetime.now().isoformat(timespec="seconds")
        self.estimator = find_function("algorithm.advantage_estimator", recipe.estimator, ESTIMATORS)
        self.policy_loss = find_function("algorithm.policy_loss", recipe.algorithm.policy_loss, POLICY_LOSSES)
        self.estimator.load()
        self.policy_loss.load()
        self.draws = training and not recipe.replays
        self.longest_sample = 32  # room for the probe, until the prompts are read
        data, whole = recipe.data, Rows()
        holds_out = recipe.eval_sets and data.eval is None
        if data.train and (self.draws or holds_out):
            whole = read_rows(data.train, data)
        self.train_rows, self.eval_rows = whole.share(data.split, 0) if self.draws else Rows(), {}
        for name, names in recipe.eval_sets.items():
            rows = whole.share(data.split, 1) if holds_out else read_rows(names, data, for_training=False)
            self.eval_rows[name] = rows.part(0, recipe.eval.max_prompts)
        self.generates = bool(self.train_rows or self.eval_rows)
        # An environment runs in this process, and may call os.chdir. That takes effect once all paths are found.
        self.working_folder = Path.cwd()
        stack.callback(os.chdir, self.working_folder)
        self.environment = _environment_class(recipe.rollout.environment) if self.generates else None
        self.environment_folder = Path.cwd()
        os.chdir(self.working_folder)
        verifiers = [find_function("reward.verifiers", entry.name, VERIFIERS) for entry in recipe.reward.verifiers]
        pool = (
            stack.enter_context(closing(VerifierPool(verifiers, recipe.reward)))
            if verifiers and self.generates
            else None
        )
        self.scorer = Scorer(recipe.reward, pool, self.hide_secrets)

    def read_models(self) -> None:
        """Fetch the models' small files, and check each role's layout against its model."""
        recipe = self.recipe
        refuse_adapter_twice(recipe)
        self.folders: dict[str, Path] = {}
        self.weights: dict[str, Weights] = {}
        self.models: dict[str, ModelConfig] = {}
        # Files that several roles load are taken to be cut for the first of them.
        layouts: dict[str, Layout] = {}
        for name, role in self.roles.items():
            location = model_location(recipe, name)
            self.folders[name] = find_model(location, weights=False).absolute()
            check_small_files(self.folders[name])
            stored = _stored_model(recipe, name, self.folders[name])
            self.weights[name] = Weights(location, stored, layout=layouts.setdefault(location, role.parallel.layout))
            self.models[name] = with_head(stored, True) if name == "critic" and not stored.shape.scalar_head else stored
        self.tokenizer_folder = find_model(recipe.model.tokenizer or recipe.model.path, weights=False).absolute()
        problems = fit_problems(recipe, self.models, self.training) + [p for n in self.roles for p in self._problems(n)]
        refuse("the recipe does not fit the model", list(map(recipe.provenance.with_sources, problems)))
        self.adapters = {name: role_adapters(recipe, name, model) for name, model in self.models.items()}
        self.context = min(model.shape.context for model in self.models.values())

    def _problems(self, name: str) -> list[str]:
        model, policy, found = self.models[name], self.models["actor"].shape, []
        if model.shape.scalar_head != (name in ("critic", "reward_model")):
            wanted = "ForSequenceClassification" if name == "reward_model" else "ForCausalLM"
            found.append(f"the {name} needs a {wanted} model, which {self.weights[name].location} is not")
        if name == "reference" and model.shape.vocab_size < policy.vocab_size:
            found.append("reference.path has a smaller vocabulary than model.path")
        return found

    def read_prompts(self) -> None:
        recipe, self.replay = self.recipe, None
        self.train_prompts: list[Prompt] | LazyPrompts = []
        self.eval_prompts: dict[str, list[Prompt]] = {}
        if self.generates:
            tools = getattr(self.environment, "tools", ())
            stop_ids = declared_stop_ids(self.folders["actor"]) | set(recipe.rollout.stop_token_ids)
            stop_ids.update(eos_ids(self.models["actor"].fields, "model.config"))
            self.tokenizer = Tokenizer(
                self.tokenizer_folder, recipe.model.trust_remote_code, tools, stop_ids, self.date
            )
            if recipe.model.config:  # the exported model must know where to stop
                fields = {"eos_token_id": sorted(self.tokenizer.stop_ids), **self.models["actor"].fields}
                self.models["actor"] = replace(self.models["actor"], fields=fields)
            self._check_vocabularies()
        if self.draws:
            maker = self._prompt_maker(recipe.data.max_prompt_tokens, recipe.rollout.max_new_tokens)
            self.train_prompts = maker.for_training(self.train_rows, checks_all=recipe.provenance.rehearses)
            self._make_room(self.train_prompts, maker)
            log_preview("data.train", self.train_rows, self.example_prompt, self.tokenizer)
        elif recipe.replays and recipe.rollout.path:
            self.replay = Replay(
                Path(recipe.rollout.path).expanduser().absolute(),
                self.models["actor"].shape,
                recipe.rollout.replay_routes,
            )
            self.longest_sample = self.replay.longest_sample
            critic_updates = recipe.critic.updates_per_step if "critic" in self.roles else None
            self.replay.check_updates(
                max(recipe.algorithm.updates_per_step, critic_updates or 0), recipe.run.steps or 0
            )
        for name, rows in self.eval_rows.items():
            limit = recipe.eval.max_prompt_tokens or recipe.data.max_prompt_tokens
            maker = self._prompt_maker(limit, recipe.eval.max_new_tokens or recipe.rollout.max_new_tokens)
            self.eval_prompts[name] = maker.all_of(rows)
            self._make_room(self.eval_prompts[name], maker)
            log_preview(f"data.eval.{name}".rstrip("."), rows, self.eval_prompts[name][0], self.tokenizer)
        if self.generates:
            self._check_rewards()

    def _check_rewards(self) -> None:
        """On every set; of a large one, on the sample that is checked before step 1."""
        train = self.train_prompts.checked if isinstance(self.train_prompts, LazyPrompts) else self.train_prompts
        sets = [prompts for prompts in (train, *self.eval_prompts.values()) if prompts]
        self.scorer.routing.check_sets([prompt for prompts in sets for prompt in prompts], self._has_other_reward)
        for prompts in sets:
            check_keys(prompts, self.scorer)

    @property
    def _has_other_reward(self) -> bool:
        return "reward_model" in self.roles or self.environment is not None

    @property
    def example_prompt(self) -> Prompt:
        prompts = self.train_prompts or next(iter(self.eval_prompts.values()))
        return prompts.example if isinstance(prompts, LazyPrompts) else prompts[0]

    @property
    def sampling_context(self) -> int:
        """The longest prompt with its response."""
        rollout = self.recipe.rollout
        return min(self.context, (rollout.uses_server and rollout.max_model_len) or self.longest_sample)

    def _prompt_maker(self, limit: int | None, new_tokens: int | None) -> PromptMaker:
        checks = self._check_prompts, self.scorer.lacks_answer
        return PromptMaker(self.tokenizer, self.recipe.data, limit, new_tokens or 0, self.context, *checks)

    def _check_prompts(self, prompts: Sequence[Prompt]) -> None:
        vocab_size, rollout = min(model.shape.vocab_size for model in self.models.values()), self.recipe.rollout
        for prompt in prompts:
            if prompt.ids.max() >= vocab_size:
                raise InputError(
                    f"{prompt.origin}: the tokenizer gives an id outside the model's vocabulary of {vocab_size}"
                )
            if rollout.uses_server and rollout.max_model_len and len(prompt.ids) >= rollout.max_model_len:
                raise InputError(
                    f"{prompt.origin}: the prompt has {len(prompt.ids)} tokens, which fill rollout.max_model_len"
                )
        self.scorer.check(prompts, self._has_other_reward)

    def _make_room(self, prompts: list[Prompt] | LazyPrompts, maker: PromptMaker) -> None:
        # An environment may bring prompts of its own.
        if self.environment or isinstance(prompts, LazyPrompts):
            longest = maker.limit or self.context
        else:
            longest = max(len(prompt.ids) for prompt in prompts)
        self.longest_sample = max(self.longest_sample, longest + maker.new_tokens)

    def _check_vocabularies(self) -> None:
        """Token ids go from role to role untouched, so they must mean the same to each."""
        others = {
            folder: name for name, folder in self.folders.items() if name != "actor" and folder != self.tokenizer_folder
        }
        for folder, name in others.items():
            if has_tokenizer(folder):
                theirs = Tokenizer(folder, self.recipe.model.trust_remote_code).inner.get_vocab()
                if not self.tokenizer.inner.get_vocab().items() <= theirs.items():
                    raise InputError(f"{name}.path has another tokenizer than model.path; all roles must share one")

    def fingerprint(self) -> str | None:
        """Of the training prompts and their order; for a large set, of their count and a sample."""
        rows = checked_at_the_start(self.train_rows)
        digest = hashlib.sha256(b"" if len(rows) == len(self.train_rows) else b"%d" % len(self.train_rows))
        for row in rows:
            digest.update(row.prompt.tobytes() if isinstance(row.prompt, np.ndarray) else ascii(row.prompt).encode())
        return digest.hexdigest() if self.draws else None
