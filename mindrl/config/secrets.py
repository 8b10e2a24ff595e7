"""Keeping tokens and passwords out of what a run writes. Each is replaced by the variable that supplies it."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from mindrl.config.schema import Recipe

_SECRET_NAME = re.compile(
    r"(?i)(.*[_.-])?((api|access|secret)?_?key|token|secret|pass(word|wd)?|credentials?|authorization|pat)"
)
# In a recipe, such as `answer_key` and `stop_token` are no secrets.
_SURELY_SECRET = re.compile(r"(?i)api|access|auth|secret|passw")
_PASSWORD_IN_URL = re.compile(r"://[^/@\s]*:[^/@\s]+@")
# A shorter value would also be found in ordinary text.
_SHORTEST = 8


def _named_texts(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _named_texts(item, str(key))
    elif isinstance(value, str):
        yield name, value


class Secrets:
    def __init__(self, recipe: Recipe) -> None:
        rollout = recipe.rollout
        # The sections whose keys the user names. A secret that no variable holds is stored under its key.
        own = [recipe.run.wandb, rollout.engine_options, rollout.environment.options]
        own += [verifier.options for verifier in recipe.reward.verifiers]
        variables = {value: name for name, value in os.environ.items()}
        named = [
            (re.sub(r"\W", "_", name).upper(), value)
            for name, value in _named_texts(own)
            if value in variables or _SURELY_SECRET.search(name) or _PASSWORD_IN_URL.search(value)
        ]
        self.names = {
            value: variables.get(value, name)
            for name, value in (*named, *os.environ.items(), *recipe.cluster.env.items())
            if len(value) >= _SHORTEST and (_SECRET_NAME.fullmatch(name) or _PASSWORD_IN_URL.search(value))
        }
        self.pattern = re.compile("|".join(map(re.escape, sorted(self.names, key=len, reverse=True))) or "(?!)")

    def hidden(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self.hidden(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hidden, value))
        if isinstance(value, str):
            return self.pattern.sub(lambda found: f"${{oc.env:{self.names[found[0]]}}}", value)
        return value


def stored_values(recipe: Recipe) -> dict[str, Any]:
    return Secrets(recipe).hidden(recipe.model_dump())
