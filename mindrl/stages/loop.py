"""The loop around a stage: samples in; metrics, evaluations and checkpoints out."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from mindrl.data.sample import Sample
from mindrl.data.saved_rollouts import write_rollouts
from mindrl.errors import InputError, Stopped, nearest
from mindrl.reporting import console
from mindrl.reporting.metrics import Metrics, sample_metrics, timed
from mindrl.reporting.run_folder import RunFolder
from mindrl.stages import ray_grpo, ray_ppo
from mindrl.stages.agreement import check_agreement
from mindrl.stages.evaluation import evaluate_sets
from mindrl.stages.experience import Experience, draw_samples, vary_flat_groups
from mindrl.stages.generation import Generator
from mindrl.stages.inputs import Inputs
from mindrl.stages.saving import Saver
from mindrl.stages.step import Step
from mindrl.stages.stopping import stop_requests
from mindrl.stages.updates import NonFiniteUpdate
from mindrl.stages.usage import UsageMeter
from mindrl.training.checkpoints import RunState
from mindrl.training.role import RoleHandle

log = logging.getLogger("mindrl")
_STAGES = {"ray_grpo": ray_grpo.learn, "ray_ppo": ray_ppo.learn}
_SAMPLES_SHOWN_EVERY = 10


class Loop:
    def __init__(
        self, inputs: Inputs, roles: Mapping[str, RoleHandle], state: RunState, folder: RunFolder, saver: Saver
    ) -> None:
        self.inputs, self.roles, self.state, self.folder, self.saver = inputs, roles, state, folder, saver
        self.recipe, self.steps = inputs.recipe, inputs.recipe.run.steps or 0
        self.generator, self.usage = (
            Generator(inputs, roles, saver.cluster),
            UsageMeter(roles, inputs.recipe.cluster.peak_tflops),
        )
        self.experience = Experience(self.generator, state.data_position)

    def run(self) -> None:
        if self.state.step == 0 and self.inputs.eval_prompts:
            self.state.metrics = self._evaluate(0)
            self._report(0, self.state.metrics)
        with stop_requests() as signals, console.progress_bar(self.state.step, self.steps) as bar:
            while self.state.step < self.steps:
                self._step()
                bar.set_postfix(reward=f"{self.state.metrics['reward/mean']:.3f}", refresh=False)
                bar.update()
                checkpoint = self.saver.save(self.state) if self.saver.is_due(self.state) else None
                if signals and self.state.step < self.steps:
                    checkpoint = checkpoint or self.saver.save(self.state)
                    raise Stopped(
                        f"stopped after step {self.state.step}, saved in {checkpoint}; run again to continue",
                        signals[0],
                    )

    def _step(self) -> None:
        step, run = Step(self.state.step + 1, self.inputs, self.roles, self.state), self.recipe.run
        with self._profiled(step.number), step.phase("step"):
            samples, version = self._samples(step), self._version
            if self.recipe.reward.vary_flat_groups:
                vary_flat_groups(samples)
            if run.save_rollouts:
                write_rollouts(self.folder.rollouts_file(step.number), step.number, samples)
            try:
                with self.generator.scheduler.in_background():
                    _STAGES[self.recipe.stage](step, samples)
            except NonFiniteUpdate as error:
                write_rollouts(path := self.folder.rollouts_file(step.number), step.number, samples)
                raise NonFiniteUpdate(f"{error}; its samples are in {path}, for rollout.engine=replay") from None
        check_agreement(step.number, samples, version, self.recipe.rollout.agreement)
        step.metrics.update(self.usage.measure(step.number, samples, step.metrics["time/step"]))
        if step.number == 1 or step.number % _SAMPLES_SHOWN_EVERY == 0 or step.number == self.steps:
            console.show_samples(step.number, samples)
        if self.inputs.eval_prompts and (
            step.number == self.steps or (run.eval_interval and step.number % run.eval_interval == 0)
        ):
            step.metrics.update(self._evaluate(step.number))
        if step.number == 1:
            self._check_best_metric({**self.state.metrics, **step.metrics})
        self.state.step, self.state.data_position, self.state.metrics = (
            step.number,
            self.experience.position,
            step.metrics,
        )
        self._report(step.number, step.metrics)

    @contextmanager
    def _profiled(self, number: int) -> Iterator[None]:
        groups = {id(role.workers): role for role in reversed(list(self.roles.values()))}
        roles = list(groups.values()) if number in self.recipe.run.profile else []
        for role in roles:
            folder = self.saver.cluster.path_for_workers(self.folder.path / "profiles" / f"step_{number}")
            own = [(folder / f"{role.name}_rank_{rank}",) for rank in range(role.workers.size)]
            role.workers.submit(None, "start_profile", own).result()
        yield
        for role in roles:
            role.workers.submit(None, "stop_profile", [()] * role.workers.size).result()

    def _samples(self, step: Step) -> list[Sample]:
        if self.inputs.replay:
            samples = self.inputs.replay.samples(step.number)
            step.metrics.update(sample_metrics(samples))
            return samples
        rollout, engine = self.recipe.rollout, self.generator.engine
        is_due = (step.number - 1) % rollout.sync.interval == 0 or engine.sampler is engine.actor
        self.generator.load_weights(self._version if is_due or engine.version is None else engine.version, step.metrics)
        samples = draw_samples(self.experience, step.number, step.metrics)
        with step.phase("sync"):
            engine.sleep()
        if rollout.lags:
            step.metrics["rollout/lag"] = self._version - min(int(np.min(s.weight_versions)) for s in samples)  # type: ignore[arg-type]
        return samples

    @property
    def _version(self) -> int:
        return self.state.roles["actor"]["applied_updates"]

    def _evaluate(self, number: int) -> Metrics:
        metrics: Metrics = {}
        with timed(metrics, "eval"):
            self.generator.load_weights(self._version, {})
            metrics.update(evaluate_sets(self.generator))
        self.usage.reset()
        shown = (
            f"{key} {value:.3f}"
            for key, value in metrics.items()
            if key.endswith(("/accuracy", "/reward")) or "@" in key
        )
        log.info("step %d: %s", number, ", ".join(shown))
        return metrics

    def _check_best_metric(self, metrics: Metrics) -> None:
        name = self.recipe.run.best_metric
        if name and name not in metrics and not (name.startswith("actor/") and self.recipe.critic.warmup_steps):
            raise InputError(f"run.best_metric: the run has no metric {name}; {nearest(name, metrics)}")

    def _report(self, number: int, metrics: Metrics) -> None:
        ordered = dict(sorted(metrics.items(), key=lambda item: item[0].startswith(("time/", "perf/"))))
        self.folder.add_metrics(number, ordered)
        log.log(console.STEP, "%s", console.step_line(number, self.steps, ordered))
