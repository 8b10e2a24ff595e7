"""A data set's rows, with their prompts and answers found."""

import ast
import json
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import accumulate
from typing import Any

import numpy as np

from mindrl.config.schema import Data, names_in
from mindrl.data.formats.delimited import DelimitedTable
from mindrl.data.formats.indexed import IndexedTable
from mindrl.data.formats.table import Fields, Table, folded
from mindrl.data.sources import open_tables
from mindrl.errors import InputError

_PROMPT_KEYS = ("prompt", "question", "problem", "messages", "query", "instruction")
_VERLS_ANSWER = "reward_model.ground_truth"
_ANSWER_KEYS = ("answer", "ground_truth", _VERLS_ANSWER, "metadata.answer", "solution", "label", "target")
# A file's keys are chosen from so many first rows.
_FIRST_ROWS = 20

Message = dict[str, Any]


@dataclass
class Row:
    # An array is token ids, and then the fields are too.
    prompt: str | list[Message] | np.ndarray
    answer: Any
    fields: Fields
    origin: str


def _lookup(fields: Fields, key: str, origin: str) -> Any:
    if key in fields:
        return fields[key]
    alike = [name for name in fields if folded(name) == folded(key)]
    if len(alike) > 1:
        raise InputError(f"{origin} has both {alike[0]!r} and {alike[1]!r}, so {key} could be either")
    head, dot, rest = key.partition(".")
    inner = _lookup(fields, head, origin) if dot and not alike else None
    return fields[alike[0]] if alike else _lookup(inner, rest, origin) if isinstance(inner, dict) else None


def _first_key(candidates: Sequence[str], rows: Sequence[Fields], origin: str) -> str | None:
    return next((key for key in candidates for fields in rows if _lookup(fields, key, origin) is not None), None)


def _cell_as_messages(text: str) -> Any:
    """A spreadsheet's cell may hold a chat, as JSON or as pandas prints it."""
    for parse in (json.loads, ast.literal_eval) if text.startswith("[{") and "role" in text else ():
        try:
            return parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return text


def _checked_prompt(prompt: Any, key: str, origin: str) -> str | list[Message]:
    if isinstance(prompt, str) and prompt.strip():
        return prompt
    if not (isinstance(prompt, list) and prompt):
        raise InputError(f"{origin}: {key} must be text or a list of messages, and not empty")
    messages = []
    for message in prompt:
        parts = {part: isinstance(message, dict) and _lookup(message, part, origin) for part in ("role", "content")}
        if not all(isinstance(part, str) for part in parts.values()):
            raise InputError(f"{origin}: each message of {key} needs a role and a content, both text")
        # Parquet gives every message all the fields that any has.
        others = {name: value for name, value in message.items() if value is not None and folded(name) not in parts}
        messages.append({**parts, **others, "role": folded(parts["role"])})
    if messages[-1]["role"] == "assistant":
        raise InputError(f"{origin}: {key} ends with the assistant's message; remove it, since the model writes that")
    return messages


def _final_answer(answer: Any) -> Any:
    """As text, whichever way the file stores a number. GSM8K's are worked solutions that end in `#### 18`."""
    if isinstance(answer, list):
        return [_final_answer(one) for one in answer]
    if type(answer) is int:
        return str(answer)
    if isinstance(answer, float | Decimal):
        return format(Decimal(str(answer)).normalize(), "f") if math.isfinite(answer) else None
    if isinstance(answer, str) and answer.strip().rpartition("\n")[2].count("####") == 1:
        return answer.rpartition("####")[2].strip()
    return answer


def _prompt_keys(data: Data) -> Sequence[str]:
    return _PROMPT_KEYS if data.prompt_key == "auto" else [data.prompt_key]


class _TableRows:
    def __init__(self, table: Table, data: Data) -> None:
        self.table, self.data = table, data
        self.answer_keys = _ANSWER_KEYS if data.answer_key == "auto" else [data.answer_key]
        first = [table.fields(index) for index in range(min(len(table), _FIRST_ROWS))]
        self.prompt_key = _first_key(_prompt_keys(data), first, table.name) or _prompt_keys(data)[0]
        self.answer_key = _first_key(self.answer_keys, first, table.name)
        if isinstance(table, IndexedTable) and (
            data.system_prompt is not None or data.prompt_template or data.chat_template_kwargs
        ):
            raise InputError(
                f"{table.name} is tokenised already, so no template or system prompt can be applied; unset them"
            )

    def row(self, index: int) -> Row:
        fields, origin, data = self.table.fields(index), self.table.origin(index), self.data
        if isinstance(self.table, IndexedTable):
            return Row(
                fields["input_ids"],
                fields.get("labels" if data.answer_key == "auto" else data.answer_key),
                fields,
                origin,
            )
        answer_key = self.answer_key or _first_key(self.answer_keys, [fields], origin) or self.answer_keys[0]
        prompt, answer = _lookup(fields, self.prompt_key, origin), _lookup(fields, answer_key, origin)
        if prompt is None or (answer is None and data.answer_key != "auto"):
            key, setting = (self.prompt_key, "prompt_key") if prompt is None else (answer_key, "answer_key")
            raise InputError(
                f"{origin} has no value for {key!r} (its fields: {', '.join(fields) or 'none'}); see data.{setting}"
            )
        if isinstance(self.table, DelimitedTable):
            prompt = _cell_as_messages(prompt)
        # A verl function expects its ground truth in the type that it was stored in.
        answer = answer if answer_key == _VERLS_ANSWER and not isinstance(answer, str) else _final_answer(answer)
        fields = {**{folded(name): value for name, value in fields.items()}, **fields}
        return Row(_checked_prompt(prompt, self.prompt_key, origin), answer, fields, origin)


@dataclass(frozen=True)
class Rows:
    """Some of the rows of several tables, read as they are asked for."""

    tables: Sequence[_TableRows] = ()
    starts: Sequence[int] = (0,)
    chosen: range = range(0)

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Row:
        number = bisect_right(self.starts, self.chosen[index]) - 1
        return self.tables[number].row(self.chosen[index] - self.starts[number])

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def part(self, start: int | None, stop: int | None, step: int | None = None) -> "Rows":
        return replace(self, chosen=self.chosen[start:stop:step])

    def share(self, split: Sequence[float] | None, number: int) -> "Rows":
        if not split:
            return self
        start, stop = (round(len(self) * sum(split[:end]) / sum(split)) for end in (number, number + 1))
        if start == stop:
            raise InputError(f"data.split leaves no row for {'evaluation' if number else 'training'}, of {len(self)}")
        return self.part(start, stop)


def read_rows(names: str | list[str], data: Data, for_training: bool = True) -> Rows:
    tables = [
        table
        for name in names_in(names)
        for table in open_tables(name, for_training, data.encoding, _prompt_keys(data))
    ]
    starts = [0, *accumulate(map(len, tables))]
    if not starts[-1]:
        raise InputError(f"the data set {', '.join(names_in(names))} is empty")
    return Rows([_TableRows(table, data) for table in tables], starts, range(starts[-1]))
