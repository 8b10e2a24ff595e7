from collections.abc import Sequence

import numpy as np

from mindrl.data.prompts import Fitted, LazyPrompts
from mindrl.data.sample import Prompt
from mindrl.host import DaemonThreads


class PromptStream:
    """The data set, epoch after epoch. Its whole state is `position`, which counts dropped prompts too."""

    def __init__(self, prompts: Sequence[Prompt] | LazyPrompts, shuffle: bool, seed: int) -> None:
        self.prompts, self.shuffle, self.seed = prompts, shuffle, seed
        self.position = 0
        # Of a large set, those that the last `take` dropped or truncated for their length, or dropped for no answer.
        self.overlong = self.unanswered = 0
        self._epoch, self._order, self._ahead = -1, np.arange(len(prompts)), DaemonThreads(1)

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, len(self.prompts))
        if self.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.prompts))
        return int(self._order[index])

    def take(self, count: int) -> dict[int, Prompt]:
        """The next prompts, by their position in the stream."""
        taken, prompts = dict[int, Prompt](), self.prompts
        self.overlong = self.unanswered = 0
        while len(taken) < count:
            index = self._index(self.position)
            fitted = prompts.fitted(index) if isinstance(prompts, LazyPrompts) else Fitted([prompts[index]], [], [])
            if fitted.kept:
                taken[self.position] = fitted.kept[0]
            self.position += 1
            self.overlong += len(fitted.long)
            self.unanswered += len(fitted.unanswered)
        if isinstance(prompts, LazyPrompts):
            # Tokenised while the model works. A fault shows again when its prompt is taken.
            for position in range(self.position, self.position + count):
                self._ahead.submit(prompts.fitted, self._index(position))
        return taken
