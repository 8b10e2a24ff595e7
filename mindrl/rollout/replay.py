from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_convert.shape import ModelShape
from mindrl.data.jsonl import read_jsonl
from mindrl.data.sample import Sample
from mindrl.data.saved_rollouts import read_routes, read_sample
from mindrl.errors import InputError


class Replay:
    """Saved steps in order: a run's step 1 is the lowest step saved, whatever its number was."""

    def __init__(self, path: Path, shape: ModelShape, with_routes: bool = False) -> None:
        self.shape, self.with_routes = shape, with_routes
        self.has_logprobs, self.longest_sample = True, 0
        places = defaultdict(list)
        for file in sorted(path.glob("*.jsonl")) if path.is_dir() else [path]:
            for line, offset, row in read_jsonl(file):
                step, sample = self._read(row, f"{file}:{line}")
                places[step].append((file, offset, line))
                self.longest_sample = max(self.longest_sample, len(sample.prompt_ids) + len(sample.response_ids))
                self.has_logprobs &= sample.sampler_logprobs is not None
        if not places:
            raise InputError(f"rollout.path: {path} holds no saved rollouts (lines of .jsonl files)")
        self.steps = [places[step] for step in sorted(places)]

    def _read(self, row: dict[str, Any], where: str) -> tuple[int, Sample]:
        step, sample = read_sample(row, where, self.shape.vocab_size, self.shape.context)
        sample.routes = read_routes(row, where, self.shape) if self.with_routes else None
        return step, sample

    def samples(self, step: int) -> list[Sample]:
        samples = []
        prompts: dict[tuple[int | str, bytes], np.ndarray] = {}
        for file, offset, line in self.steps[step - 1]:
            with closing(read_jsonl(file, offset, line)) as rows:
                _, sample = self._read(next(rows)[2], f"{file}:{line}")
            sample.prompt_ids = prompts.setdefault((sample.group, sample.prompt_ids.tobytes()), sample.prompt_ids)
            samples.append(sample)
        return samples
