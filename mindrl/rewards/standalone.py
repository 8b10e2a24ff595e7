"""A verifier outside a run, for `mindrl.verifier`."""

import inspect
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mindrl.errors import InputError, RunError, nearest
from mindrl.rewards.calling import ARGUMENTS, BadReward, Caller
from mindrl.rewards.names import VERIFIERS
from mindrl.rewards.score import Score
from mindrl.user_code import find_function

_OUR_NAMES = {"solution_str": "response", "ground_truth": "answer"}
# What a verifier gets when the caller leaves these out. It must be given the others that it needs.
_DEFAULTS = {"prompt": "", "in_thinking": False}
_OPTIONAL = (*_DEFAULTS, "row", "data_source", "extra_info")


class StandaloneVerifier:
    """A built-in verifier or a user's, called in this process with no limit on time or memory."""

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name = name
        self.caller = Caller(name, find_function("mindrl.verifier", name, VERIFIERS).load(), options)

    def __call__(self, response: str | None = None, answer: Any = None, **others: Any) -> Score:
        """Score one response against the key `answer`. `others` are any further arguments of a verifier."""
        if unknown := [key for key in others if key not in ARGUMENTS]:
            raise InputError(f"a verifier has no argument {unknown[0]!r}; {nearest(unknown[0], ARGUMENTS)}")
        sample = {**_DEFAULTS, "row": {}, "response": response, "answer": answer}
        sample.update({_OUR_NAMES.get(key, key): value for key, value in others.items()})
        for key in self.caller.required:
            if key not in _OPTIONAL and sample.get(_OUR_NAMES.get(key, key)) is None:
                raise InputError(f"the verifier {self.name} needs the argument {key}")
        try:
            if inspect.iscoroutinefunction(self.caller.function):
                with ThreadPoolExecutor(1) as thread:  # a notebook's own thread already runs an event loop
                    grade = thread.submit(self.caller, sample).result()
            else:
                grade = self.caller(sample)
        except BadReward as error:
            raise RunError(f"the verifier {self.name} {error}, which is not a reward") from None
        return Score(grade.score, grade.extracted)
