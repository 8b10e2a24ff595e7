"""The order in which a run takes its training prompts."""

from collections.abc import Sequence

import numpy as np

from mindrl.data.prompts import Fitted, LazyPrompts
from mindrl.data.sample import Prompt
from mindrl.host import DaemonThreads


class PromptStream:
    """A dataset's prompts, epoch after epoch. With `shuffle`, each epoch has its own order, drawn from `seed`.

    Its whole state is `position`, which counts dropped prompts too.
    """

    def __init__(self, prompts: Sequence[Prompt] | LazyPrompts, shuffle: bool, seed: int) -> None:
        self.prompts = prompts
        self.shuffle = shuffle
        self.seed = seed
        self.position = 0
        # How many lazy prompts the last `take` dropped or truncated for their length, and dropped for having no answer.
        self.overlong = self.unanswered = 0
        self._epoch = -1
        self._order = np.arange(len(prompts))
        self._prefetcher = DaemonThreads(1)

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, len(self.prompts))
        if self.shuffle and epoch != self._epoch:
            self._order = np.random.default_rng([self.seed, epoch]).permutation(len(self.prompts))
            self._epoch = epoch
        return int(self._order[index])

    def take(self, count: int) -> dict[int, Prompt]:
        """Advance by `count` usable prompts, and return them by their position in the stream."""
        prompts = self.prompts
        taken: dict[int, Prompt] = {}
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
                self._prefetcher.submit(prompts.fitted, self._index(position))
        return taken
