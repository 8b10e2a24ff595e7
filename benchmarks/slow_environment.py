import itertools
import random
import time
from typing import Any

from mindrl import Environment, Feedback


class SlowJudge(Environment):
    """Takes 0.3 s at the median, and over 4 s one time in ten, as a sandbox that runs tests might."""

    episodes = itertools.count()

    def __init__(self) -> None:
        self.seconds = min(random.Random(next(self.episodes)).lognormvariate(-1.2, 2.0), 8.0)

    def reset(self, prompt: str, answer: Any, row: dict[str, Any]) -> None:
        pass

    def step(self, response: str) -> Feedback:
        time.sleep(self.seconds)
        return Feedback(reward=self.seconds % 1)
