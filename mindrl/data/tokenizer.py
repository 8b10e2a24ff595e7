"""The model's tokenizer: rows to prompts, ids to text, and the ids that end a response."""

import threading
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_convert.model_config import read_json
from mindrl.config.schema import Data
from mindrl.data.rows import Message, Row
from mindrl.data.sample import Prompt
from mindrl.errors import InputError
from mindrl.host import importing

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "*.tiktoken")
_MARKS = ("MINDRLTURN", "MINDRLMESSAGE")


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


class Tokenizer:
    def __init__(self, folder: Path, trust_remote_code: bool, tools: Sequence[Any] = ()) -> None:
        with importing("transformers"):
            from transformers import AutoTokenizer, logging

        # Prompts are prepared on a second thread, and a call may change the tokenizer's settings.
        self.tools, self._lock = list(tools), threading.Lock()
        logging.set_verbosity_error()
        if not has_tokenizer(folder):
            raise InputError(f"{folder} has no tokenizer; copy the model's tokenizer files into it")
        try:
            self.inner = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # transformers raises many kinds
            raise InputError(f"cannot load the tokenizer in {folder}: {' '.join(str(error).split())}") from None
        self.stop_ids = {self.inner.eos_token_id} - {None}
        for name in ("config.json", "generation_config.json"):
            declared = read_json(folder / name).get("eos_token_id") if (folder / name).exists() else None
            self.stop_ids |= set(declared if isinstance(declared, list) else [declared]) - {None}
        # Markers such as <think> may be special tokens, and verifiers need to see them.
        self._hidden_ids = self.stop_ids | {self.inner.bos_token_id, self.inner.pad_token_id}

    def decode(self, ids: np.ndarray) -> str:
        with self._lock:
            return self.inner.decode([token for token in ids.tolist() if token not in self._hidden_ids])

    def encode(self, texts: list[str], add_special_tokens: bool = False, **options: bool) -> list[list[int]]:
        with self._lock:
            return self.inner(texts, add_special_tokens=add_special_tokens, **options)["input_ids"]

    def prompts(self, rows: Sequence[Row], data: Data) -> list[Prompt]:
        prompts: list[Prompt] = []
        for is_tokenised, run in groupby(rows, lambda row: isinstance(row.prompt, np.ndarray)):
            alike = list(run)
            prompts += map(self._tokenised_prompt, alike) if is_tokenised else self._text_prompts(alike, data)
        return prompts

    def _text_prompts(self, rows: Sequence[Row], data: Data) -> list[Prompt]:
        chat = data.use_chat_template and bool(self.inner.chat_template)
        if data.chat_template_kwargs and not chat:
            raise InputError("data.chat_template_kwargs is set, but no chat template is in use")
        rendered = [self._render(row, data, chat) for row in rows]
        prompts = []
        # A chat template writes the special tokens itself.
        for row, ids in zip(rows, self.encode(rendered, add_special_tokens=not chat), strict=True):
            if not ids:
                raise InputError(f"{row.origin}: the prompt has no tokens")
            messages = _as_messages(row)
            text = messages[_last_user(messages)]["content"]
            prompts.append(Prompt(np.array(ids, dtype=np.int32), text, row.answer, row.fields, row.origin))
        return prompts

    def reworded(self, prompt: Prompt, text: str, data: Data) -> Prompt:
        """With `text` as the user's only message."""
        return self.prompts([Row(prompt=text, answer=prompt.answer, fields=prompt.row, origin=prompt.origin)], data)[0]

    def between_turns(self, last_id: int, role: str, text: str, data: Data) -> list[int]:
        """What the chat template puts between two turns of the model around a message. No sampled id is touched."""
        before, after = "\n", "\n"
        if data.use_chat_template and self.inner.chat_template:
            said = zip(("user", "assistant", role), ("?", _MARKS[0], _MARKS[1]), strict=True)
            rendered = self._chat([{"role": who, "content": what} for who, what in said], data, f"a {role} message")
            before, found, after = rendered.partition(_MARKS[0])[2].partition(_MARKS[1])
            if not found:
                raise InputError(f"the model's chat template leaves out messages of the role {role!r}")
        opening, closing = self.encode([before, after])
        # The message stays text, even where it spells a special token.
        message = self.encode([text], split_special_tokens=True)[0]
        return opening[opening[:1] == [last_id] :] + message + closing

    def _tokenised_prompt(self, row: Row) -> Prompt:
        ids = row.fields["input_ids"]
        if not len(ids) or min(field.min(initial=0) for field in row.fields.values()) < 0:
            raise InputError(f"{row.origin}: the prompt has no tokens, or a field has a negative id")
        texts = {name: self.decode(field) for name, field in row.fields.items()}
        answer = None if row.answer is None else self.decode(row.answer)
        return Prompt(ids, texts.get("prompt") or texts["input_ids"], answer, texts, row.origin)

    def _render(self, row: Row, data: Data, chat: bool) -> str:
        messages = [dict(message) for message in _as_messages(row)]
        if data.prompt_template:
            last = messages[_last_user(messages)]
            last["content"] = data.prompt_template.replace("{prompt}", last["content"])
        if data.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": data.system_prompt})
        if not chat:
            if not isinstance(row.prompt, str):
                raise InputError(f"{row.origin} holds messages, but no chat template is in use; give plain text")
            return "\n\n".join(message["content"] for message in messages)
        return self._chat(messages, data, row.origin)

    def _chat(self, messages: list[Any], data: Data, origin: str) -> str:
        arguments: dict[str, Any] = {"add_generation_prompt": True, "tools": self.tools or None}
        arguments |= {**data.chat_template_kwargs, "tokenize": False}
        try:
            return self.inner.apply_chat_template(messages, **arguments)
        except Exception as error:  # a template may raise anything
            raise InputError(f"{origin}: the chat template refused it: {error}") from None


def _as_messages(row: Row) -> list[Message]:
    assert not isinstance(row.prompt, np.ndarray)
    return [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt


def _last_user(messages: Sequence[Message]) -> int:
    return max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)
