"""Which verifiers score a row, and which of them says whether a response is correct."""

import logging
from collections.abc import Collection, Sequence

from mindrl.config.schema import Verifier
from mindrl.data.sample import Prompt
from mindrl.errors import InputError

log = logging.getLogger("mindrl")
# The built-in verifiers that say nothing of correctness.
SHAPING = ("length", "format", "strict_format", "step")


def _is_shaping(verifier: Verifier) -> bool:
    if verifier.shaping is not None:
        return verifier.shaping
    return verifier.name in SHAPING or verifier.weight < 0


class Routing:
    """Matches rows with verifiers by `data_source`.

    A verifier is known by its index in `reward.verifiers`. `needs_answer` tells which of them read the key.
    """

    def __init__(self, verifiers: Sequence[Verifier], needs_answer: Sequence[bool]) -> None:
        self.verifiers = verifiers
        self.needs_answer = needs_answer
        self.judging = [index for index, verifier in enumerate(verifiers) if not _is_shaping(verifier)]

    def verifiers_of(self, prompt: Prompt) -> list[int]:
        """The indices of the verifiers that score this row: those with its source, and those with no `sources`."""
        source = prompt.row.get("data_source")
        return [
            i for i, verifier in enumerate(self.verifiers) if verifier.sources is None or source in verifier.sources
        ]

    def judge_of(self, prompt: Prompt) -> int | None:
        """The index of the verifier that decides this row's accuracy: its first that is not for shaping, if any.

        A later function for all rows that does not read the key is taken for shaping too. Otherwise it would
        decide accuracy just on the rows that the real judge's `sources` leave out.
        """
        for index in self.verifiers_of(prompt):
            verifier = self.verifiers[index]
            is_meant_to_judge = verifier.shaping is False or verifier.sources is not None or self.needs_answer[index]
            if index in self.judging and (index == self.judging[0] or is_meant_to_judge):
                return index
        return None

    def check_row(self, prompt: Prompt) -> None:
        """Refuse a row that the `sources` leave to shaping alone. For runs with no reward but the verifiers'."""
        chosen = self.verifiers_of(prompt)
        if not chosen:
            source = prompt.row.get("data_source")
            raise InputError(f"{prompt.origin}: no entry of reward.verifiers has {source!r} among its sources")
        if self.judging and not set(chosen) & set(self.judging):
            raise self._unjudged(prompt)

    def check_sets(self, prompts: Sequence[Prompt], has_other_reward: bool) -> None:
        """Given the rows of all sets, report the verifiers that score none, and the rows that none judges."""
        unjudged = [prompt for prompt in prompts if self.judge_of(prompt) is None]
        if self.judging and unjudged and not has_other_reward:
            if len(unjudged) == len(prompts):
                raise self._unjudged(unjudged[0])
            log.warning(
                "%d of %d rows count towards no accuracy, since no verifier judges them; the first is %s. "
                "If a function of yours does, give its entry `shaping: false`",
                *(len(unjudged), len(prompts), unjudged[0].origin),
            )
        self._warn_of_a_judge_without_the_key()
        used = {index for prompt in prompts for index in self.verifiers_of(prompt)}
        found = _some({repr(prompt.row.get("data_source")) for prompt in prompts})
        for index, verifier in enumerate(self.verifiers):
            if index not in used:
                log.warning(
                    "the verifier %s scores none of the rows checked: its sources are %s, and their data_source is %s",
                    *(verifier.name, verifier.sources, found),
                )

    def _warn_of_a_judge_without_the_key(self) -> None:
        """A first function for all rows that ignores the key, before one that reads it, may be meant for shaping."""
        readers = [index for index in self.judging if self.needs_answer[index]]
        if not readers or readers[0] == self.judging[0]:
            return
        first = self.verifiers[self.judging[0]]
        if first.shaping is None and first.sources is None:
            log.warning(
                "%s decides accuracy, though it does not read the answer, as %s does; "
                "give its entry `shaping: true`, or `shaping: false` if that is meant",
                *(first.name, self.verifiers[readers[0]].name),
            )

    def _unjudged(self, prompt: Prompt) -> InputError:
        others = ", ".join(self.verifiers[index].name for index in self.verifiers_of(prompt))
        judge = self.verifiers[self.judging[0]]
        return InputError(
            f"{prompt.origin}: only {others} would score this row, and nothing would judge its answer: "
            f"{judge.name} does not have its data_source {prompt.row.get('data_source')!r} "
            f"among its sources {judge.sources}; add it in reward.verifiers"
        )


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:5])
    return f"{shown}, ..." if len(names) > 5 else shown
