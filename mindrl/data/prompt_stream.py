from collections.abc import Sequence

import numpy as np

from mindrl.data.prompts import LazyPrompts
from mindrl.data.sample import Prompt
from mindrl.host import DaemonThreads


class PromptStream:
    """The data set, epoch after epoch. Its whole state is `position`, which counts dropped prompts too."""

    def __init__(self, prompts: Sequence[Prompt] | LazyPrompts, shuffle: bool, seed: int) -> None:
        self.prompts, self.shuffle, self.seed = prompts, shuffle, seed
        self.position = 0
        # Of a large set, those that the last `take` dropped or truncated.
        self.overlong = 0
        self._epoch, self._order, self._ahead = -1, np.arange(len(prompts)), DaemonThreads(1)

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, len(self.prompts))
        if self.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(len(self.prompts))
        return int(self._order[index])

    def take(self, count: int) -> dict[int, Prompt]:
        """The next prompts, by their position in the stream."""
        taken, prompts, self.overlong = dict[int, Prompt](), self.prompts, 0
        while len(taken) < count:
            index = self._index(self.position)
            prompt, is_long = prompts.fitted(index) if isinstance(prompts, LazyPrompts) else (prompts[index], False)
            if prompt is not None:
                taken[self.position] = prompt
            self.position, self.overlong = self.position + 1, self.overlong + is_long
        if isinstance(prompts, LazyPrompts):
            # Tokenised while the model works. A fault shows again when its prompt is taken.
            for position in range(self.position, self.position + count):
                self._ahead.submit(prompts.fitted, self._index(position))
        return taken
