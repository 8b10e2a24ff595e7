import time

import mindrl


class Echo(mindrl.Environment):
    """Answers each turn with its length and the text of a special token."""

    def __init__(self, turns=3, fault=None):
        self.left, self.fault = turns, fault

    def reset(self, prompt, answer, row):
        return f"say {answer}"

    def step(self, response):
        time.sleep(30 if self.fault == "hang" else len(response) % 3 / 200)
        if self.fault == "raise":
            raise KeyError("lost")
        if self.fault:
            return "not feedback"
        self.left -= 1
        return mindrl.Feedback(f"{len(response)}<end>" if self.left else None, reward=len(response) / 10)
