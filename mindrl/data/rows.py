"""A data set's rows, with their prompts and answers found."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindrl.config.schema import Data
from mindrl.data.jsonl import read_jsonl
from mindrl.data.sums import BUILT_IN_SETS
from mindrl.errors import InputError, nearest

_PROMPT_KEYS = ("prompt", "question", "problem", "messages", "query", "instruction")
_ANSWER_KEYS = ("answer", "ground_truth", "reward_model.ground_truth", "solution", "label", "target")
Message = dict[str, Any]


@dataclass
class Row:
    prompt: str | list[Message]
    answer: Any
    fields: dict[str, Any]
    origin: str


def _lookup(fields: Any, key: str) -> Any:
    if key in fields:
        return fields[key]
    head, dot, rest = key.partition(".")
    return _lookup(fields[head], rest) if dot and isinstance(fields.get(head), dict) else None


def _choose_key(setting: str, candidates: Sequence[str], rows: Sequence[dict[str, Any]]) -> str | None:
    if setting != "auto":
        return setting
    return next((key for fields in rows for key in candidates if _lookup(fields, key) is not None), None)


def _checked_prompt(prompt: Any, key: str, origin: str) -> str | list[Message]:
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise InputError(f"{origin}: {key} must be text or a list of messages, and not empty")
    for message in prompt:
        if not (isinstance(message, dict) and all(isinstance(message.get(part), str) for part in ("role", "content"))):
            raise InputError(f"{origin}: each message of {key} needs a role and a content, both text")
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"{origin}: {key} ends with the assistant's message; remove it, since the model writes that")
    return prompt


def _final_answer(answer: Any) -> Any:
    """GSM8K's answers are worked solutions that end in `#### 18`."""
    if isinstance(answer, str) and answer.strip().rpartition("\n")[2].count("####") == 1:
        return answer.rpartition("####")[2].strip()
    return answer


def read_rows(name: str, data: Data) -> list[Row]:
    if name.startswith("builtin:"):
        if name not in BUILT_IN_SETS:
            raise InputError(f"there is no data set {name}; {nearest(name, BUILT_IN_SETS)}")
        numbered = list(enumerate(BUILT_IN_SETS[name](), 1))
    else:
        numbered = [(line, fields) for line, _, fields in read_jsonl(Path(name).expanduser())]
    if not numbered:
        raise InputError(f"the data set {name} is empty")
    all_fields = [fields for _, fields in numbered]
    prompt_key = _choose_key(data.prompt_key, _PROMPT_KEYS, all_fields) or "prompt"
    answer_key = _choose_key(data.answer_key, _ANSWER_KEYS, all_fields)

    rows = []
    for line, fields in numbered:
        origin, prompt = f"{name}:{line}", _lookup(fields, prompt_key)
        answer = _lookup(fields, answer_key) if answer_key else None
        if prompt is None or (answer is None and data.answer_key != "auto"):
            key, setting = (prompt_key, "prompt_key") if prompt is None else (answer_key, "answer_key")
            raise InputError(
                f"{origin} has no value for {key!r} (its fields: {', '.join(fields) or 'none'}); see data.{setting}"
            )
        rows.append(Row(_checked_prompt(prompt, prompt_key, origin), _final_answer(answer), fields, origin))
    return rows
