"""How a run's data and models differ from those of the checkpoint that it resumes. Each function returns problems."""

import filecmp
import hashlib
from collections.abc import Iterable
from pathlib import Path

from checkpoint_convert.model_config import read_json
from mindrl.config.models import as_saved
from mindrl.config.placement import TRAINED
from mindrl.config.resuming import changes
from mindrl.data.prompts import LazyPrompts
from mindrl.data.tokenizer import Tokenizer, has_tokenizer
from mindrl.stages.inputs import Inputs
from mindrl.stages.model_fingerprints import computing_fields
from mindrl.training.checkpoints import RunState, role_folder

_CHOOSE_ROWS = ("data.train", "data.split", "data.prompt_key", "data.encoding")
_LIMIT_LENGTH = ("data.max_prompt_tokens", "rollout.max_new_tokens")
_CHANGE_LENGTH = (
    *("data.overlong_prompts", "data.system_prompt", "data.prompt_template", "data.use_chat_template"),
    *("data.chat_template_kwargs", "model.tokenizer", "rollout.environment.name"),
)
_DROP_UNANSWERED = ("data.missing_answers", "data.answer_key", "reward.verifiers")
# A save rewrites these, since its weights are not quantised and have no prediction layer.
_REWRITTEN_FIELDS = ("quantization_config", "num_nextn_predict_layers")


def _changed(inputs: Inputs, saved: RunState, keys: Iterable[str]) -> str:
    changed = changes(saved.recipe, inputs.recipe)
    return ", ".join(f"{key} changed ({changed[key]})" for key in keys if key in changed)


def changed_data(inputs: Inputs, saved: RunState) -> list[str]:
    if saved.data_fingerprint == inputs.fingerprint():
        return []
    cause = _changed(inputs, saved, _CHOOSE_ROWS) or f"the run read {saved.recipe['data'].get('train')}"
    return [f"data.train has other prompts, so the position in the data would mean something else; {cause}"]


def kept_prompts_fingerprint(inputs: Inputs) -> str | None:
    """Of the prompts that the position in the data counts. None for a large set, where it counts dropped rows too."""
    if isinstance(inputs.train_prompts, LazyPrompts) or not inputs.train_prompts:
        return None
    return hashlib.sha256(ascii([prompt.text for prompt in inputs.train_prompts]).encode()).hexdigest()


def _keeps_the_same_by_its_keys(inputs: Inputs, saved: RunState) -> bool:
    """For a checkpoint that has no fingerprint of them."""
    recipe, data = inputs.recipe, saved.recipe["data"]
    if data.get("overlong_prompts") != "drop":
        return len(inputs.train_prompts) == len(inputs.train_rows)

    def room(limit: int | None, new_tokens: int | None) -> int:
        return min(limit or inputs.context, inputs.context - (new_tokens or 0))

    before = room(data.get("max_prompt_tokens"), saved.recipe["rollout"].get("max_new_tokens"))
    now = room(recipe.data.max_prompt_tokens, recipe.rollout.max_new_tokens)
    return before == now and not _changed(inputs, saved, _CHANGE_LENGTH)


def kept_prompts_changed(inputs: Inputs, saved: RunState) -> list[str]:
    now, before = kept_prompts_fingerprint(inputs), saved.kept_prompts_fingerprint
    if now is None or (now == before if before else _keeps_the_same_by_its_keys(inputs, saved)):
        return []
    cause = _changed(inputs, saved, (*_LIMIT_LENGTH, *_CHANGE_LENGTH, *_DROP_UNANSWERED))
    return [
        f"{cause or 'the tokenizer, its chat template or the answers in data.train changed'}, so data.overlong_prompts "
        "and data.missing_answers now keep other rows, and the position in the data would mean something else"
    ]


def _changed_config(inputs: Inputs, role: str, folder: Path) -> list[str]:
    model = inputs.models[role]
    before, now = computing_fields(read_json(folder / "config.json")), computing_fields(model.fields)
    keys = sorted(key for key in {*before, *now} if key not in _REWRITTEN_FIELDS and before.get(key) != now.get(key))
    if not keys:
        return []
    if model.has_family:  # whose shape says which fields matter
        saved = as_saved(model, folder)
        if (saved.shape, saved.tensor_shapes) == (model.shape, model.tensor_shapes):
            return []
    section = role if getattr(getattr(inputs.recipe, role), "path", None) else "model"
    differences = ", ".join(f"{key} {before.get(key)!r} -> {now.get(key)!r}" for key in keys)
    return [
        f"the config.json of {section}.path, or {section}.config, changed ({differences}), "
        f"but the {role} was trained as the earlier one describes it"
    ]


def _changed_vocabulary(inputs: Inputs, checkpoint: Path) -> list[str]:
    if not (inputs.generates and has_tokenizer(checkpoint)):
        return []
    names = [
        path.name
        for pattern in ("token*", "vocab*", "added_tokens*", "*.model", "*.tiktoken")
        for folder in (checkpoint, inputs.tokenizer_folder)
        for path in folder.glob(pattern)
        if path.is_file()
    ]
    if filecmp.cmpfiles(checkpoint, inputs.tokenizer_folder, names, shallow=False)[0] == names:
        return []
    before = Tokenizer(checkpoint, inputs.recipe.model.trust_remote_code).inner.get_vocab()
    if before.items() <= inputs.tokenizer.inner.get_vocab().items():
        return []
    key = "model.tokenizer" if inputs.recipe.model.tokenizer else "model.path"
    return [f"the tokenizer in {key} gives tokens other ids than the checkpoint's, which the weights were trained on"]


def changed_models(inputs: Inputs, checkpoint: Path) -> list[str]:
    """Against the config.json and the tokenizer in the checkpoint itself."""
    problems = _changed_vocabulary(inputs, checkpoint)
    for role in (role for role in TRAINED if role in inputs.roles):
        problems += _changed_config(inputs, role, role_folder(checkpoint, role))
    return problems
