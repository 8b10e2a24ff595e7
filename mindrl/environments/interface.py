"""What a multi-turn environment implements, and a parser of the model's tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

# The built-in environments, by the name that a recipe gives.
ENVIRONMENTS = {"calculator": "mindrl.environments.calculator:Calculator"}


@dataclass(frozen=True)
class Feedback:
    """An environment's answer to a turn. With no `observation`, the episode ends."""

    observation: str | None = None
    # Added to the verifiers' score.
    reward: float = 0.0
    # Whose message the observation is, in the chat template.
    role: str = "tool"


class Environment:
    """The base class of multi-turn tasks. A subclass implements `step`, and may implement `reset`.

    Each sample gets an instance of its own, made with the recipe's `options`. Instances run in threads.
    """

    # JSON schemas of functions, for the chat template's `tools`.
    tools: ClassVar[list[dict[str, Any]]] = []

    def reset(self, prompt: str, answer: Any, row: dict[str, Any]) -> str | None:
        """Begin an episode. Text that it returns takes the prompt's place."""
        return None

    def step(self, response: str) -> Feedback:
        """Answer the text of the model's turn."""
        raise NotImplementedError


def tool_calls(response: str) -> list[dict[str, Any]]:
    """The JSON object of each `<tool_call>{"name": ..., "arguments": {...}}</tool_call>` in a response.

    A call that is malformed has the name None, and no arguments.
    """
    calls = []
    for text in re.findall(r"<tool_call>(.*?)</tool_call>", response, re.DOTALL):
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            call = None
        valid = isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)
        calls.append(call if valid else {"name": None, "arguments": {}})
    return calls
