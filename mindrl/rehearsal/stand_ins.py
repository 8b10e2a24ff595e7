"""The overrides that put a tiny model in each role, and generated files in place of those that are not here."""

from pathlib import Path
from typing import Any

from checkpoint_convert import CheckpointError
from checkpoint_convert.model_config import ModelConfig, parse_model_config
from checkpoint_convert.model_files import find_model
from mindrl.config.freezing import freeze_problems
from mindrl.config.keys import schema_keys
from mindrl.config.models import with_head
from mindrl.config.schema import Recipe, names_in
from mindrl.data.formats.indexed import is_indexed
from mindrl.data.sources import data_exists
from mindrl.data.tokenizer import has_tokenizer
from mindrl.planning.shapes import Shapes
from mindrl.rehearsal import generated
from mindrl.roles import TRAINED, WITH_OWN_PATH, Role

_UNKNOWN = {"model_type": "llama", "max_position_embeddings": 2**20, "vocab_size": 2**18}
_UNKNOWN.update(num_hidden_layers=4, hidden_size=32, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2)
_UNKNOWN_WITH_EXPERTS = {**_UNKNOWN, "model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 16}


def _is_missing_code(name: str) -> bool:
    module = name.rpartition(":")[0]
    return module.endswith(".py") and not Path(module).expanduser().is_file()


class StandIns:
    """Writes tiny models into `folder`, and stand-ins for a tokenizer or datasets that are not on this machine.

    `overrides` points the recipe at them, and replaces missing user code. `notes` tells the user of each change.
    """

    def __init__(self, recipe: Recipe, shapes: Shapes, folder: Path) -> None:
        self.recipe = recipe
        self.folder = folder
        self.overrides: dict[str, Any] = {}
        self.notes: list[str] = []
        real = shapes.models.get(Role.ACTOR)
        self.real = real if real and real.has_family else self._unknown_model(real)
        self.replays = recipe.replays and Path(recipe.rollout.path or "").expanduser().exists()
        self.has_tokenizer = self._find_tokenizer()
        self._replace_models(shapes)
        self._replace_datasets()
        self._replace_code()

    def _note_missing(self, what: str, stand_in: object) -> None:
        self.notes.append(f"{what} is not on this machine; {stand_in} stands in")

    def _unknown_model(self, real: ModelConfig | None) -> ModelConfig:
        """A llama or qwen3_moe config, for a model that cannot be found or has no family here."""
        fields = _UNKNOWN_WITH_EXPERTS if self.recipe.actor.parallel.ep > 1 else _UNKNOWN
        if real:
            self.notes.append(f"{real.family.model_type} cannot be shrunk; the {fields['model_type']} family stands in")
            return parse_model_config(
                {**fields, "vocab_size": real.shape.vocab_size, "max_position_embeddings": real.shape.context}
            )
        model = parse_model_config(fields)
        self._note_missing(f"the config of {self.recipe.model.path}", f"the {model.family.model_type} family")
        return model

    def _find_tokenizer(self) -> bool:
        """Use the real tokenizer if it is here, or else write one of bytes. Returns whether it is the real one."""
        location = self.recipe.model.tokenizer or self.recipe.model.path
        try:
            if has_tokenizer(folder := find_model(location, weights=False)):
                self.overrides["model.tokenizer"] = str(folder)
                return True
        except CheckpointError:
            pass
        self.overrides["model.tokenizer"] = str(generated.write_byte_tokenizer(self.folder / "tokenizer"))
        self._note_missing(f"the tokenizer of {location}", "a generated one of bytes, with no limit on prompts,")
        return False

    def _replace_models(self, shapes: Shapes) -> None:
        recipe = self.recipe
        vocab_size = None if self.has_tokenizer or self.replays else generated.BYTE_VOCABULARY
        policy = generated.tiny_model(self.real, vocab_size)
        self.notes.append(f"{recipe.model.path} becomes a random {policy.family.model_type} of 4 small layers")
        self.overrides.update(
            {"model.path": str(generated.write_model(self.folder / "policy", policy, 0)), "model.config": None}
        )
        for seed, role in enumerate(WITH_OWN_PATH, 1):
            self.overrides[f"{role}.config"] = None
            if role in recipe.roles() and recipe.own_path(role):
                # Of the policy's family, so that it fits the policy's layout.
                model = with_head(policy, scalar=role.has_scalar_head)
                self.overrides[f"{role}.path"] = str(generated.write_model(self.folder / role, model, seed))
        for role in TRAINED:
            patterns = recipe.config_of(role).freeze
            self.overrides[f"{role}.freeze"] = [one for one in patterns if not freeze_problems("", [one], policy)]
            lora = recipe.config_of(role).lora
            has_other_family = self.real is not shapes.models.get(Role.ACTOR)
            if lora.path or (lora.targets and has_other_family):
                self.overrides[f"{role}.lora"] = {"rank": 4, "alpha": lora.alpha, "targets": [], "path": None}
        if not self.has_tokenizer:
            self.overrides.update({"data.max_prompt_tokens": None, "eval.max_prompt_tokens": None})
        elif not recipe.data.max_prompt_tokens and recipe.rollout.max_new_tokens:
            # The prompts must still leave room for the real responses.
            self.overrides["data.max_prompt_tokens"] = self.real.shape.context - recipe.rollout.max_new_tokens

    def _dataset(self, names: str | list[str], for_training: bool = False) -> str | list[str]:
        """The same dataset if it can be read here, or else the path of a generated one."""
        absent = [name for name in names_in(names) if not data_exists(name, for_training)]
        absent += [
            f"the tokenizer of {name}" for name in names_in(names) if is_indexed(name) and not self.has_tokenizer
        ]
        if not absent:
            return names
        self._note_missing(absent[0], "a generated set of sums")
        return str(generated.write_sums(self.folder / "sums.jsonl", self.recipe))

    def _replace_datasets(self) -> None:
        data = self.recipe.data
        if self.recipe.replays and not self.replays:
            self.overrides.update({"rollout.engine": "native", "rollout.path": None, "rollout.max_new_tokens": 8})
            self.overrides["data.train"] = self._dataset(self.recipe.rollout.path or "")
        elif not self.replays:
            self.overrides["data.train"] = self._dataset(data.train or "", for_training=True)
        if isinstance(data.eval, dict):
            self.overrides["data.eval"] = {name: self._dataset(path) for name, path in data.eval.items()}
        elif data.eval:
            self.overrides["data.eval"] = self._dataset(data.eval)

    def _replace_code(self) -> None:
        entries = self.recipe.reward.verifiers
        if missing := [entry for entry in entries if _is_missing_code(entry.name)]:
            kept = [entry.model_dump() for entry in entries if entry not in missing and entry.name != "exact_match"]
            self.overrides["reward.verifiers"] = [*kept, {"name": "exact_match"}]
            for entry in missing:
                self._note_missing(entry.name, "the verifier exact_match")
        for name in ("advantage_estimator", "policy_loss"):
            function = getattr(self.recipe.algorithm, name)
            if _is_missing_code(function):
                self.overrides[f"algorithm.{name}"] = schema_keys()[f"algorithm.{name}"].default
                self._note_missing(function, "the default")
