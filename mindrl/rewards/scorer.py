"""From a response to its reward."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

from mindrl.config.schema import Reward
from mindrl.data.sample import Prompt, Sample
from mindrl.errors import InputError, RunError
from mindrl.rewards.pool import Verdict, VerifierPool

log = logging.getLogger("mindrl")
Verdicts = dict[int, Future[Verdict]]


def _label(name: str) -> str:
    return name.rpartition(":")[2]


class Scorer:
    def __init__(self, settings: Reward, pool: VerifierPool | None) -> None:
        self.settings, self.pool = settings, pool
        names = [verifier.name for verifier in settings.verifiers]
        short = [_label(name) for name in names]
        self.labels = short if len(set(short)) == len(short) else names

    def _verifiers_of(self, prompt: Prompt) -> list[int]:
        source = prompt.row.get("data_source")
        return [
            i
            for i, verifier in enumerate(self.settings.verifiers)
            if verifier.sources is None or source in verifier.sources
        ]

    def check(self, prompts: Sequence[Prompt], has_other_reward: bool) -> None:
        needs_answer = self.pool.needs_answer() if self.pool else []
        for prompt in prompts:
            chosen = self._verifiers_of(prompt)
            if not chosen and not has_other_reward:
                source = prompt.row.get("data_source")
                raise InputError(f"{prompt.origin}: no entry of reward.verifiers has {source!r} among its sources")
            if prompt.answer in (None, "") and (needy := [self.labels[i] for i in chosen if needs_answer[i]]):
                raise InputError(
                    f"{prompt.origin} has no answer, which the verifier {needy[0]} needs; see data.answer_key"
                )

    def submit(self, sample: Sample, max_new_tokens: int) -> Verdicts:
        prompt = sample.prompt
        assert prompt
        arguments = {"prompt": prompt.text, "response": sample.text, "answer": prompt.answer, "row": prompt.row}
        arguments.update(response_tokens=len(sample.response_ids), max_new_tokens=max_new_tokens)
        return {index: self.pool.submit(index, arguments) for index in self._verifiers_of(prompt)} if self.pool else {}

    def finish(
        self, samples: Sequence[Sample], verdicts: Sequence[Verdicts], model_scores: Sequence[float] | None
    ) -> None:
        """Set each sample's score. A verifier that fails on a sample adds nothing to it, and is counted and shown."""
        attempts, failures = Counter[int](), Counter[tuple[int, str]]()
        first_failure: dict[tuple[int, str], str] = {}
        for position, (sample, own) in enumerate(zip(samples, verdicts, strict=True)):
            assert sample.prompt
            where = f"sample {position} (group {sample.group}, {sample.prompt.origin})"
            sample.details = {"errors": 0, "timeouts": 0}
            for index, future in own.items():
                (kind, content), label = future.result(), self.labels[index]
                attempts[index] += 1
                if kind == "invalid":
                    raise RunError(f"the verifier {self.settings.verifiers[index].name}, on {where}, {content}")
                score, extras = content if kind == "scored" else (0.0, dict[str, float]())
                if kind != "scored":
                    failures[index, kind] += 1
                    first_failure.setdefault((index, kind), f"{where}: {content}")
                    sample.details[f"{kind}s"] += 1
                sample.score += self.settings.verifiers[index].weight * score
                sample.details.update(
                    {f"{label}/score": score, **{f"{label}/{key}": value for key, value in extras.items()}}
                )
                if sample.correct is None:
                    sample.correct = extras.get("acc", score) >= 1
            if model_scores is not None:
                if not math.isfinite(model_scores[position]):
                    raise RunError(f"the reward model gave {model_scores[position]} for {where}")
                sample.score += self.settings.model_weight * model_scores[position]
                sample.details["reward_model/score"] = model_scores[position]

        for (index, kind), count in failures.items():
            summary = f"the verifier {self.labels[index]} had {count} {kind}(s) in {attempts[index]} samples"
            if kind == "error" and count == len(samples):
                raise RunError(f"{summary}; the first was {first_failure[index, kind]}")
            log.warning("%s, each scored 0; the first was %s", summary, first_failure[index, kind])


def shaped_reward(sample: Sample, settings: Reward, max_new_tokens: int) -> float:
    truncated = sample.finish == "length"
    reward = 0.0 if truncated and settings.truncated_reward == "zero" else sample.score
    if settings.truncated_reward == "soft":
        buffer = settings.overlong_buffer or max(max_new_tokens // 5, 1)
        reward -= settings.overlong_penalty * max(len(sample.response_ids) - (max_new_tokens - buffer), 0) / buffer
    return reward - settings.missing_eos_penalty * truncated
