import os
import time

import numpy as np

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


class Careless(mindrl.Environment):
    """Uses up its row and its options, leaves the working directory, and gives NumPy's numbers."""

    def __init__(self, elsewhere, lives):
        os.chdir(elsewhere)
        self.life = lives.pop()

    def reset(self, prompt, answer, row):
        self.task = row["tasks"].pop()

    def step(self, response):
        return mindrl.Feedback(reward=np.float32(self.task + self.life))
