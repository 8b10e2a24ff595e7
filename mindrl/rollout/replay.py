from collections import defaultdict
from functools import lru_cache
from pathlib import Path

import numpy as np

from checkpoint_convert.shape import ModelShape
from mindrl.data.formats.jsonl import open_records
from mindrl.data.formats.table import Table
from mindrl.data.sample import Sample
from mindrl.data.saved_rollouts import read_routes, read_sample
from mindrl.errors import InputError


class Replay:
    """Saved steps in order: a run's step 1 is the lowest step saved, whatever its number was."""

    def __init__(self, path: Path, shape: ModelShape, with_routes: bool = False) -> None:
        self.shape, self.with_routes = shape, with_routes
        # A run may have saved more files than a process can keep open.
        self._open = lru_cache(maxsize=8)(open_records)
        self.has_logprobs, self.longest_sample = True, 0
        places = defaultdict(list)
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            records = self._open(file)
            for index in range(len(records)):
                step, sample = self._read(records, index)
                places[step].append((file, index))
                self.longest_sample = max(self.longest_sample, len(sample.prompt_ids) + len(sample.response_ids))
                self.has_logprobs &= sample.sampler_logprobs is not None
        if not places:
            raise InputError(f"rollout.path: {path} holds no saved rollouts (lines of .jsonl files)")
        self.steps = [places[step] for step in sorted(places)]

    def _read(self, records: Table, index: int) -> tuple[int, Sample]:
        row, where = records.fields(index), records.origin(index)
        step, sample = read_sample(row, where, self.shape.vocab_size, self.shape.context)
        sample.routes = read_routes(row, where, self.shape) if self.with_routes else None
        return step, sample

    def samples(self, step: int) -> list[Sample]:
        samples = []
        prompts: dict[tuple[int | str, bytes], np.ndarray] = {}
        for file, index in self.steps[step - 1]:
            _, sample = self._read(self._open(file), index)
            sample.prompt_ids = prompts.setdefault((sample.group, sample.prompt_ids.tobytes()), sample.prompt_ids)
            samples.append(sample)
        return samples
