"""The rows of a run's datasets, before they are tokenised."""

import hashlib
from dataclasses import dataclass

import numpy as np

from mindrl.config.schema import Recipe
from mindrl.data.prompts import rows_to_check
from mindrl.data.rows import Rows, read_rows


@dataclass(frozen=True)
class Datasets:
    # None unless the run generates its own rollouts.
    train: Rows | None
    # By name; a lone set has the empty name.
    eval: dict[str, Rows]

    @property
    def has_prompts(self) -> bool:
        """Whether the run generates anything, and so needs a tokenizer, verifiers and a sampler."""
        return bool(self.train or self.eval)

    def fingerprint(self) -> str | None:
        """A digest of the training prompts and their order; for a large set, of their count and a sample."""
        if self.train is None:
            return None
        rows = rows_to_check(self.train)
        digest = hashlib.sha256(b"" if len(rows) == len(self.train) else b"%d" % len(self.train))
        for row in rows:
            digest.update(row.prompt.tobytes() if isinstance(row.prompt, np.ndarray) else ascii(row.prompt).encode())
        return digest.hexdigest()


def read_datasets(recipe: Recipe, training: bool) -> Datasets:
    """Open `data.train` and `data.eval`, as far as the run needs them, and apply `data.split`."""
    data = recipe.data
    needs_prompts = training and recipe.generates_rollouts
    holds_out = recipe.eval_sets and data.eval is None
    whole = read_rows(data.train, data) if data.train and (needs_prompts or holds_out) else Rows()
    train = whole.share(data.split, 0) if needs_prompts else None
    held_out = {}
    for name, files in recipe.eval_sets.items():
        rows = whole.share(data.split, 1) if holds_out else read_rows(files, data, for_training=False)
        held_out[name] = rows.part(0, recipe.eval.max_prompts)
    return Datasets(train, held_out)
