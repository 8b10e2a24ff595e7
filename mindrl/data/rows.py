"""A data set's rows, with their prompts and answers found."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mindrl.config.schema import Data
from mindrl.data.indexed import is_indexed, read_indexed
from mindrl.data.jsonl import read_jsonl
from mindrl.data.sums import BUILT_IN_SETS
from mindrl.errors import InputError, nearest

_PROMPT_KEYS = ("prompt", "question", "problem", "messages", "query", "instruction")
_ANSWER_KEYS = ("answer", "ground_truth", "reward_model.ground_truth", "metadata.answer", "solution", "label", "target")
Message = dict[str, Any]


@dataclass
class Row:
    # An array is token ids, and then the fields are too.
    prompt: str | list[Message] | np.ndarray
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


def data_exists(name: str) -> bool:
    return name.startswith("builtin:") or is_indexed(name) or Path(name).expanduser().exists()


def share_of(rows: list[Row], split: Sequence[float] | None, part: int) -> list[Row]:
    if not split:
        return rows
    start, stop = (round(len(rows) * sum(split[:end]) / sum(split)) for end in (part, part + 1))
    if start == stop:
        raise InputError(f"data.split leaves no row for {'evaluation' if part else 'training'}, of {len(rows)}")
    return rows[start:stop]


def _tokenised_rows(name: str, data: Data) -> list[Row]:
    if data.system_prompt is not None or data.prompt_template or data.chat_template_kwargs:
        raise InputError(f"{name} is tokenised already, so no template or system prompt can be applied; unset them")
    key = "labels" if data.answer_key == "auto" else data.answer_key
    rows = [
        Row(row["input_ids"], row.get(key), row, f"{name}:{line}") for line, row in enumerate(read_indexed(name), 1)
    ]
    if not rows:
        raise InputError(f"the data set {name} is empty")
    return rows


def read_rows(name: str, data: Data) -> list[Row]:
    if is_indexed(name):
        return _tokenised_rows(name, data)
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
