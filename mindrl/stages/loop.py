"""The loop around a stage: samples in; metrics, evaluations and checkpoints out."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from mindrl.config.secrets import Secrets
from mindrl.data.prompts import LateInputError
from mindrl.errors import InputError, Stopped, nearest
from mindrl.reporting import console
from mindrl.reporting.metrics import Metrics, timed
from mindrl.reporting.run_folder import RunFolder
from mindrl.reporting.trackers import Trackers
from mindrl.stages import ray_grpo, ray_ppo
from mindrl.stages.agreement import check_agreement
from mindrl.stages.evaluation import evaluate_sets
from mindrl.stages.generation import Generator
from mindrl.stages.inputs import Inputs
from mindrl.stages.rollouts import Rollouts
from mindrl.stages.saving import Saver
from mindrl.stages.step import Step
from mindrl.stages.stopping import stop_requests
from mindrl.stages.updates import NonFiniteUpdate
from mindrl.stages.usage import UsageMeter
from mindrl.training.checkpoints import RunState, checkpoint_folder
from mindrl.training.role import RoleHandle

log = logging.getLogger("mindrl")
_STAGES = {"ray_grpo": ray_grpo.train_step, "ray_ppo": ray_ppo.train_step}
_SAMPLES_SHOWN_EVERY = 10


class Loop:
    def __init__(
        self,
        inputs: Inputs,
        roles: Mapping[str, RoleHandle],
        state: RunState,
        folder: RunFolder,
        saver: Saver,
        trackers: Trackers,
    ) -> None:
        self.inputs, self.roles, self.state, self.folder, self.saver = inputs, roles, state, folder, saver
        self.recipe, self.steps = inputs.recipe, inputs.recipe.run.steps or 0
        self.generator, self.usage = (
            Generator(inputs, roles, saver.cluster),
            UsageMeter(roles, inputs.recipe.cluster.peak_tflops),
        )
        self.rollouts = Rollouts(self.generator, folder, state.data_position)
        self.trackers, self.secrets = trackers, Secrets(self.recipe)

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

    def _save_before_failing(self) -> str:
        if self.state.step and checkpoint_folder(self.folder.path, self.state.step) not in self.saver.kept:
            self.saver.save(self.state)
        return f"; step {self.state.step} is saved, so mend that in place and run again" * bool(self.state.step)

    def _step(self) -> None:
        step, run = Step(self.state.step + 1, self.inputs, self.roles, self.state), self.recipe.run
        version = self.state.actor_version
        try:
            with self._profiled(step.number), step.phase("step"):
                _STAGES[self.recipe.stage](step, self.rollouts)
        except NonFiniteUpdate as error:
            self.rollouts.save(step)
            path = self.folder.rollouts_file(step.number)
            raise NonFiniteUpdate(f"{error}; its samples are in {path}, for rollout.engine=replay") from None
        except LateInputError as error:
            raise InputError(f"{error}{self._save_before_failing()}") from None
        samples = self.rollouts.latest
        self.folder.add_best_and_worst(step.number, samples, self.secrets.hidden)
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
            self.rollouts.experience.position,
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

    def _evaluate(self, number: int) -> Metrics:
        metrics: Metrics = {}
        with timed(metrics, "eval"):
            self.generator.load_weights(self.state.actor_version, {})
            metrics.update(evaluate_sets(self.generator))
            self.generator.engine.release()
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
        self.trackers.add(number, ordered)
        log.log(console.STEP, "%s", console.step_line(number, self.steps, ordered))
