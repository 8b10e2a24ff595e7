"""Rows to prompts that fit the model: all at once, or for a large set as they are needed."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from mindrl.config.schema import Data
from mindrl.data.rows import Rows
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


@dataclass
class PromptMaker:
    tokenizer: Tokenizer
    data: Data
    limit: int | None
    new_tokens: int
    context: int
    # Raises for a prompt that the run cannot use.
    check: Callable[[Sequence[Prompt]], None]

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

    def fit(self, rows: Rows) -> tuple[list[Prompt], list[Prompt]]:
        """The prompts that are kept, and those that were too long."""
        prompts, room, overlong = self.tokenizer.prompts(list(rows), self.data), self.room, self.data.overlong_prompts
        long = [prompt for prompt in prompts if len(prompt.ids) > room]
        if long and (overlong == "refuse" or room < 1):
            raise self._too_long(long[0], ", or set data.overlong_prompts to drop or truncate" * (room > 0))
        kept = [replace(one, ids=one.ids[-room:]) for one in prompts if len(one.ids) <= room or overlong == "truncate"]
        self.check(kept)
        return kept, long

    def all_of(self, rows: Rows, among: str = "prompts") -> list[Prompt]:
        kept, long = self.fit(rows)
        if not kept:
            raise self._too_long(long[0])
        if long:
            done = "dropped" if self.data.overlong_prompts == "drop" else "truncated"
            counts = f"{len(long)} of {len(rows)} {among}"
            log.warning("%s %s, which exceed %d tokens; the first is %s", done, counts, self.room, long[0].origin)
        return kept

    def for_training(self, rows: Rows, checks_all: bool) -> "list[Prompt] | LazyPrompts":
        if len(sample := checked_at_the_start(rows)) == len(rows):
            return self.all_of(rows)
        first = self.all_of(sample, f"sampled prompts (the set has {len(rows)}, and data/overlong_prompts counts on)")[
            0
        ]
        for start in range(0, len(rows) * checks_all, _MOST_AT_ONCE):
            self.fit(rows.part(start, start + _MOST_AT_ONCE))
        return LazyPrompts(rows, self, first)


class LazyPrompts:
    def __init__(self, rows: Rows, maker: PromptMaker, example: Prompt) -> None:
        self.rows, self.maker, self.example = rows, maker, example
        # Holds what was prepared ahead until it is taken.
        self.fitted = lru_cache(maxsize=8192)(self._fitted)

    def __len__(self) -> int:
        return len(self.rows)

    def _fitted(self, index: int) -> tuple[Prompt | None, bool]:
        """The prompt, unless it is dropped; and whether it was too long."""
        try:
            kept, long = self.maker.fit(self.rows.part(index, index + 1))
        except InputError as error:
            raise LateInputError(str(error)) from None
        return next(iter(kept), None), bool(long)
