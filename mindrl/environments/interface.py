import json
import re
from dataclasses import dataclass
from typing import Any, ClassVar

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
    """Each sample gets an instance of its own, made with the recipe's `options`. Instances run in threads."""

    # JSON schemas of functions, for the chat template's `tools`.
    tools: ClassVar[list[dict[str, Any]]] = []

    def reset(self, prompt: str, answer: Any, row: dict[str, Any]) -> str | None:
        """Begin an episode. Text that it returns takes the prompt's place."""
        return None

    def step(self, response: str) -> Feedback:
        """Answer the text of the model's turn."""
        raise NotImplementedError


def tool_calls(response: str) -> list[dict[str, Any]]:
    """Each `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`. One that is malformed has the name None."""
    calls = []
    for text in re.findall(r"<tool_call>(.*?)</tool_call>", response, re.DOTALL):
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            call = None
        valid = isinstance(call, dict) and isinstance(call.get("name"), str) and isinstance(call.get("arguments"), dict)
        calls.append(call if valid else {"name": None, "arguments": {}})
    return calls
