"""Generated two-number sums: a task that a small model learns in minutes."""

import random
from typing import Any

_EVAL_SIZE = 128


def _split(held_out: bool) -> list[dict[str, Any]]:
    pairs = [(first, second) for first in range(2, 60) for second in range(2, 20)]
    # `random()` is the one method whose stream Python keeps the same across versions.
    generator = random.Random(0)
    pairs.sort(key=lambda pair: generator.random())
    chosen = pairs[:_EVAL_SIZE] if held_out else pairs[_EVAL_SIZE:]
    return [{"prompt": f"What is {first} + {second}?", "answer": str(first + second)} for first, second in chosen]


BUILT_IN_SETS = {"builtin:sums": lambda: _split(False), "builtin:sums-eval": lambda: _split(True)}
