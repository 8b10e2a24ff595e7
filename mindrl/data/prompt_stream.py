import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mindrl.data.sample import Prompt
from mindrl.errors import InputError

log = logging.getLogger("mindrl")


def fit_lengths(prompts: list[Prompt], limit: int | None, new_tokens: int, context: int, overlong: str) -> list[Prompt]:
    room = min(limit or context, context - new_tokens)
    long = [prompt for prompt in prompts if len(prompt.ids) > room]
    if not long:
        return prompts
    if overlong == "refuse" or room < 1 or (overlong == "drop" and len(long) == len(prompts)):
        cause = (
            f"max_prompt_tokens is {limit}; raise it"
            if room == limit
            else f"with {new_tokens} new tokens it exceeds the model's context of {context}; lower max_new_tokens"
        )
        raise InputError(
            f"{long[0].origin}: the prompt has {len(long[0].ids)} tokens, but {cause}"
            + f", or set data.overlong_prompts for the {len(long)} prompt(s) that are too long" * (overlong == "refuse")
        )
    done = "dropped" if overlong == "drop" else "truncated"
    log.warning(
        "%s %d of %d prompts, which exceed %d tokens; the first is %s",
        done,
        len(long),
        len(prompts),
        room,
        long[0].origin,
    )
    if overlong == "drop":
        return [prompt for prompt in prompts if len(prompt.ids) <= room]
    return [replace(prompt, ids=prompt.ids[-room:]) for prompt in prompts]


class PromptStream:
    """The data set, epoch after epoch. Its whole state is `position`."""

    def __init__(self, prompts: Sequence[Prompt], shuffle: bool, seed: int) -> None:
        self.prompts, self.shuffle, self.seed = prompts, shuffle, seed
        self.position = 0
        self._epoch, self._order = -1, np.arange(len(prompts))

    def take(self, count: int) -> dict[int, Prompt]:
        """The next prompts, by their position in the stream."""
        taken = {}
        for position in range(self.position, self.position + count):
            epoch, index = divmod(position, len(self.prompts))
            if self.shuffle and epoch != self._epoch:
                self._epoch, self._order = (
                    epoch,
                    np.random.default_rng([self.seed, epoch]).permutation(len(self.prompts)),
                )
            taken[position] = self.prompts[self._order[index]]
        self.position += count
        return taken
