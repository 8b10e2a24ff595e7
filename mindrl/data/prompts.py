"""Rows to prompts that fit the model: all at once, or for a large set as they are needed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from mindrl.config.schema import Data
from mindrl.data.rows import Rows, has_answer
from mindrl.data.sample import Prompt
from mindrl.data.tokenizer import Tokenizer
from mindrl.errors import InputError

log = logging.getLogger("mindrl")

# Of a set with more rows than the first, about as many as the second are checked before step 1.
_MOST_AT_ONCE, _SAMPLED = 10_000, 1_000


class LateInputError(InputError):
    """A row of a large set, found wrong in the middle of a run."""


def checked_at_the_start(rows: Rows) -> Rows:
    return rows if len(rows) <= _MOST_AT_ONCE else rows.part(None, None, len(rows) // _SAMPLED)


class Fitted(NamedTuple):
    kept: list[Prompt]
    # Those that were dropped or truncated for their length.
    long: list[Prompt]
    # Those that were dropped for having no answer.
    unanswered: list[Prompt]


@dataclass
class PromptMaker:
    tokenizer: Tokenizer
    data: Data
    limit: int | None
    new_tokens: int
    context: int
    # Raises for a prompt that the run cannot use.
    check: Callable[[Sequence[Prompt]], None]
    # Whether a prompt has no answer, and its verifiers need one.
    lacks_answer: Callable[[Prompt], bool] = lambda prompt: not has_answer(prompt.answer)

    @property
    def room(self) -> int:
        return min(self.limit or self.context, self.context - self.new_tokens)

    def _too_long(self, prompt: Prompt, advice: str = "") -> InputError:
        cause = (
            f"max_prompt_tokens is {self.limit}; raise it"
            if self.room == self.limit
            else f"with {self.new_tokens} new tokens it exceeds the model's context of {self.context}; "
            "lower max_new_tokens"
        )
        return InputError(f"{prompt.origin}: the prompt has {len(prompt.ids)} tokens, but {cause}{advice}")

    def fit(self, rows: Rows) -> Fitted:
        """Tokenise and check the rows, under `data.missing_answers` and `data.overlong_prompts`."""
        prompts, unanswered = list[Prompt](), list[Prompt]()
        for prompt in self.tokenizer.prompts(list(rows), self.data):
            is_dropped = self.data.missing_answers == "drop" and self.lacks_answer(prompt)
            (unanswered if is_dropped else prompts).append(prompt)
        room, overlong = self.room, self.data.overlong_prompts
        long = [prompt for prompt in prompts if len(prompt.ids) > room]
        if long and (overlong == "refuse" or room < 1):
            raise self._too_long(long[0], ", or set data.overlong_prompts to drop or truncate" * (room > 0))
        kept = [replace(one, ids=one.ids[-room:]) for one in prompts if len(one.ids) <= room or overlong == "truncate"]
        self.check(kept)
        return Fitted(kept, long, unanswered)

    def all_of(self, rows: Rows, among: str = "prompts") -> list[Prompt]:
        """The prompts that are kept, which are never none. The log counts the others."""
        kept, long, unanswered = self.fit(rows)
        if not kept and long:
            raise self._too_long(long[0])
        if not kept:
            raise InputError(
                f"{unanswered[0].origin} has no answer, nor has any other that was checked; see data.answer_key"
            )
        if unanswered:
            counts = f"{len(unanswered)} of {len(rows)} {among}"
            log.warning("dropped %s, which have no answer; the first is %s", counts, unanswered[0].origin)
        if long:
            done = "dropped" if self.data.overlong_prompts == "drop" else "truncated"
            counts = f"{len(long)} of {len(rows)} {among}"
            log.warning("%s %s, which exceed %d tokens; the first is %s", done, counts, self.room, long[0].origin)
        return kept

    def for_training(self, rows: Rows, checks_all: bool) -> "list[Prompt] | LazyPrompts":
        if len(sample := checked_at_the_start(rows)) == len(rows):
            return self.all_of(rows)
        checked = self.all_of(sample, f"sampled prompts (the set has {len(rows)}, and the data/ metrics count on)")
        for start in range(0, len(rows) * checks_all, _MOST_AT_ONCE):
            self.fit(rows.part(start, start + _MOST_AT_ONCE))
        return LazyPrompts(rows, self, checked)


class LazyPrompts:
    def __init__(self, rows: Rows, maker: PromptMaker, checked: list[Prompt]) -> None:
        """`checked` are the sampled prompts that were kept before step 1."""
        self.rows, self.maker, self.checked, self.example = rows, maker, checked, checked[0]
        # Holds what was prepared ahead until it is taken.
        self.fitted = lru_cache(maxsize=8192)(self._fitted)

    def __len__(self) -> int:
        return len(self.rows)

    def _fitted(self, index: int) -> Fitted:
        try:
            return self.maker.fit(self.rows.part(index, index + 1))
        except InputError as error:
            raise LateInputError(str(error)) from None
