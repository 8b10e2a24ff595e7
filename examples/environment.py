"""Your own environment: the model is told whether its answer was too high or too low, and may try again.

mindrl train quickstart rollout.environment.name=examples/environment.py:HigherOrLower reward.verifiers=[] \
    rollout.max_new_tokens=96 data.eval=null run.dir=runs/environment
"""

import re
from typing import Any

import mindrl


class HigherOrLower(mindrl.Environment):
    def __init__(self, cost_of_a_try: float = 0.1) -> None:
        self.cost_of_a_try = cost_of_a_try

    def reset(self, prompt: str, answer: Any, row: dict[str, Any]) -> None:
        self.target = int(answer)

    def step(self, response: str) -> mindrl.Feedback:
        numbers = [int(digits) for digits in re.findall(r"\d{1,9}", response)]
        if numbers[-1:] == [self.target]:
            return mindrl.Feedback(reward=1.0)
        hint = "a number?" if not numbers else "higher." if numbers[-1] < self.target else "lower."
        return mindrl.Feedback(hint, reward=-self.cost_of_a_try, role="user")
