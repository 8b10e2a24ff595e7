"""Calling a verifier with the arguments that it names, and reading what it returns."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from mindrl.errors import InputError

_OURS = ("prompt", "response", "answer", "row", "response_tokens", "max_new_tokens")
_VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")


class BadReward(Exception):
    """A verifier returned something that is not a reward."""


class Caller:
    def __init__(self, name: str, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        self.function, self.options = function, options
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in (*_OURS, *_VERLS, *options):
                raise InputError(
                    f"the verifier {name} takes {parameter.name!r}; its arguments can be {', '.join(_OURS)}"
                )
        if unknown := [key for key in options if not takes_any and key not in (p.name for p in named)]:
            raise InputError(f"the verifier {name} does not take the option {unknown[0]!r}")
        self.wanted = {p.name for p in named} | set(_OURS if takes_any else ())
        self.needs_answer = any(p.name in ("answer", "ground_truth") and p.default is p.empty for p in named)

    def __call__(self, sample: Mapping[str, Any]) -> tuple[float, dict[str, float]]:
        """The score, and the numbers among its extras."""
        row = sample["row"]
        verl = row.get("data_source"), sample["response"], sample["answer"], row.get("extra_info") or {}
        available = {**sample, **dict(zip(_VERLS, verl, strict=True))}
        result = self.function(
            **{key: value for key, value in available.items() if key in self.wanted} | dict(self.options)
        )
        if inspect.isawaitable(result):
            result = _event_loop().run_until_complete(result)
        extras = dict(result) if isinstance(result, Mapping) else {"score": result}
        if (score := _number(extras.pop("score", None))) is None:
            raise BadReward(
                f"returned {repr(result)[:80]}; a reward is one finite number, or a dict with that as 'score'"
            )
        return score, {str(key): number for key, value in extras.items() if (number := _number(value)) is not None}


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One for the process's life, since clients that a verifier keeps are tied to their loop.
    return asyncio.new_event_loop()


def _number(value: Any) -> float | None:
    if isinstance(value, str) or getattr(value, "ndim", 0) > 0:
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None
