"""`mindrl doctor RECIPE`: the cut recipe trains, is saved and resumed, and is compared with float32 on CPU."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from mindrl.checkpoints.state import complete_checkpoints
from mindrl.config.keys import overridden
from mindrl.config.schema import Recipe
from mindrl.data.replay import Replay
from mindrl.doctor import engine, ropes, switches
from mindrl.doctor.comparison import ModuleErrors, altered_messages, compare_ends, compare_layer
from mindrl.doctor.cutting import STEPS, Cut
from mindrl.doctor.rank_state import Block, checksums, stale_weights
from mindrl.doctor.rank_trace import LinearLoss
from mindrl.doctor.reference import Reference
from mindrl.doctor.report import Report, described, first_wrong
from mindrl.doctor.saved_weights import SavedWeights
from mindrl.doctor.started_run import StartedRun, started
from mindrl.doctor.trace import Trace, Tracer, choose_samples
from mindrl.protocol.engines import RoleEngine
from mindrl.reporting.console import LogFile
from mindrl.reporting.run_folder import RunFolder
from mindrl.reporting.trackers import Trackers
from mindrl.roles import TRAINED, Role
from mindrl.rollout.generator import Generator
from mindrl.stages.loop import Loop

log = logging.getLogger("mindrl")


@contextmanager
def _only_in_the_log_file() -> Iterator[None]:
    """A random model's responses and rewards would only fill the console."""
    levels = {handler: handler.level for handler in log.handlers if not isinstance(handler, LogFile)}
    for handler in levels:
        handler.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


class CutRun:
    def __init__(self, cut: Cut, report: Report, logs: Path, tokens: int) -> None:
        self.cut, self.recipe, self.report, self.logs, self.tokens = cut, cut.recipe, report, logs, tokens
        self.folder = RunFolder(Path(self.recipe.run.dir or ""))
        self.checkpoint: Path | None = None
        self.saved_state: dict[Role, list[dict[Block, int]]] = {}
        self.switches_in_use: set[str] = set()
        self.disagreements: list[engine.Agreement] = []
        self.trainers_switch: switches.Overrides | None = None

    def examine(self) -> None:
        cut, report = self.cut, self.report
        report.untested += cut.untested()
        cut.write_files()
        with report.checking("training", tries_the_recipe=True), started(self.recipe, self.logs) as run:
            self._train(run)
        if 1 in self.folder.saved_rollouts():
            with report.checking("the comparison with CPU"):
                self._compare_trainer()
        else:
            report.untested.append("the trainer's layers, since no tokens were drawn")
        if self.disagreements:
            with report.checking("the search for the engine's fault"):
                self._diagnose_engine()

    def _state(self, run: StartedRun) -> dict[Role, list[dict[Block, int]]]:
        return {role: run.on_ranks(role, checksums, role) for role in TRAINED if role in run.roles}

    def _train(self, run: StartedRun) -> None:
        inputs, roles, rollout = run.session.inputs, run.roles, self.recipe.rollout
        self.folder.path.mkdir()
        self.switches_in_use = run.on_ranks(Role.ACTOR, switches.switches_in_use)[0]
        with closing(Trackers(self.recipe, self.folder, 0)) as trackers:
            loop = Loop(inputs, roles, run.session.cluster, run.session.state, self.folder, trackers)
            log.info("training for %d steps", STEPS)
            with _only_in_the_log_file():
                loop.run()
        self.checkpoint, self.saved_state = complete_checkpoints(self.folder.path)[-1], self._state(run)
        done = ["sampling", *["sleep and wake"] * rollout.shares_devices, *["weight sync"] * (Role.SAMPLER in roles)]
        self.report.add("training", True, f"{STEPS} steps: {', '.join(done)}, updates and a save")
        self._check_weights(run)

        log.info("comparing the %s engine with the trainer", rollout.engine)
        cases = engine.cases(self.cut.longest, rollout.sequences_at_a_time(self.cut.device.traits))
        assert loop.generator
        agreements = engine.measure(loop.generator.engine, run.session.state.actor_version, cases)
        measure = "median probability ratio" if engine.routes_may_differ(roles[Role.ACTOR]) else "token_mult_prob_error"
        for one in agreements:
            detail = f"{measure} {one.error:.4f} ({one.allowed:.4f})"
            self.report.add(f"{rollout.engine}, {one.case.name}", one.holds, detail)
            self.disagreements += [one] * (not one.holds)
        for role in roles.values():
            notices = [notice for usage in role.engine.call(RoleEngine.take_usage).result() for notice in usage.notices]
            self.report.untested += notices
        if rollout.uses_server:
            self._check_rope(run, agreements[-1])

    def _check_weights(self, run: StartedRun) -> None:
        by_rank = [names for role in self.saved_state for names in run.on_ranks(role, stale_weights, role)]
        stale = next((name for names in by_rank for name in names), None)
        self.report.add(
            "updated weights", not stale, f"{stale} is stale" if stale else "every rank has the optimizer's"
        )
        self.report.diagnoses += [f"After an update, a rank's {stale} is not the optimizer's own copy"] * bool(stale)

    def _check_rope(self, run: StartedRun, late: engine.Agreement) -> None:
        name, other = self.recipe.rollout.engine, ropes.engines_rope(run, late)
        detail = f"the error is {other[1]:.4f} with {other[0]}" if other else "no other setting fits better"
        self.report.add(f"{name}, rope", not other, detail)
        if other:
            self.report.diagnoses.append(
                f"The {name} engine's rope is not the model's: it computes as if the config had {other[0]}. "
                "rollout.engine=native avoids it"
            )
            self.disagreements = []  # which that explains

    def _without_engine(self, overrides: switches.Overrides) -> Recipe:
        replay = {"rollout.engine": "replay", "rollout.path": str(self.folder.saved_rollouts()[1])}
        return overridden(self.recipe, {**replay, "algorithm.kl_coef": 0.0, "algorithm.kl_target": None, **overrides})

    def _check_resume(self, run: StartedRun) -> None:
        changed = {
            f"the {role}'s {name}"
            for role, ranks in self._state(run).items()
            for before, after in zip(self.saved_state[role], ranks, strict=True)
            for (name, _), _ in before.items() ^ after.items()
        }
        detail = "every rank's weights and optimizer state are back, bit for bit"
        if changed:
            detail = f"{len(changed)} tensor(s) came back changed, such as {min(changed)}"
            self.report.diagnoses.append(f"A checkpoint does not restore what the ranks held: {detail}")
        self.report.add("save and resume", not changed, detail)

    def _trace(self, run: StartedRun) -> Trace:
        actor, recipe = run.roles[Role.ACTOR], self.recipe
        saved = Replay(self.folder.saved_rollouts()[1], actor.spec.model.shape, recipe.rollout.replay_routes)
        groups = choose_samples(saved.samples(1), self.tokens)
        # The positions are spread out to the recipe's longest, which the CPU could not reach token by token.
        stride = self.cut.real_longest // min(self.tokens, self.cut.longest)
        return Tracer(actor, groups, LinearLoss(recipe.algorithm.entropy_coef), stride).trace()

    def _compare(self, run: StartedRun, trace: Trace, only: ModuleErrors | None = None) -> list[ModuleErrors]:
        spec, initial = run.roles[Role.ACTOR].spec, Path(self.recipe.model.path)
        reference, dtype = Reference(spec.model, spec.temperature, spec.adapters), self.cut.dtype
        weights = SavedWeights(self.checkpoint or initial, spec.model)
        if spec.adapters:
            weights = SavedWeights(initial, spec.model, spec.adapters, self.checkpoint)
        read, rows = weights.reader(), []
        for layer in [only.layer] if only else reference.outline.layers:
            if layer:
                log.info("replaying %s on CPU", layer)
                rows += compare_layer(reference, layer, trace, read, dtype, spec.replays_routes)
        if only and only.layer:
            return rows
        if not only and spec.role_config.parallel.pp > 1:
            altered = next(altered_messages(reference, trace), None)
            self.report.add("pipeline messages", not altered, altered or "bit for bit")
            self.report.diagnoses += [f"A message between pipeline stages changed: {altered}"] * bool(altered)
        embedding, *rest = compare_ends(reference, trace, read, dtype)
        return [embedding, *rows, *rest]

    def _compare_trainer(self) -> None:
        if self.recipe.actor.lora.is_on and not self.checkpoint:
            self.report.untested.append("the trainer's layers, since no adapters were saved")
            return
        with started(self._without_engine({}), self.logs, self.checkpoint) as run:
            if self.checkpoint:
                self._check_resume(run)
            trace = self._trace(run)
        self.report.add_modules(self._compare(run, trace))
        if not (wrong := first_wrong(self.report.modules)):
            return

        def works(overrides: switches.Overrides) -> bool:
            with started(self._without_engine(overrides), self.logs, self.checkpoint) as run:
                trace = self._trace(run)
            return not any(row.wrong for row in self._compare(run, trace, wrong) if row.module == wrong.module)

        options = switches.for_module(wrong, self.switches_in_use)
        self.trainers_switch = switches.first_that_works(options, works)
        dtype = run.roles[Role.ACTOR].spec.dtype
        self.report.diagnoses.append(f"{described(wrong, dtype)}. {switches.verdict(options, self.trainers_switch)}")

    def _engine_agrees(self, overrides: switches.Overrides, sleeps: bool = True) -> bool:
        with started(overridden(self.recipe, overrides), self.logs, self.checkpoint, engine_sleeps=sleeps) as run:
            sampler = Generator(run.session.inputs, run.roles, run.session.cluster).engine
            cases = [one.case for one in self.disagreements]
            return all(one.holds for one in engine.measure(sampler, run.session.state.actor_version, cases))

    def _engines_fault(self) -> str:
        rollout = self.recipe.rollout
        log.info("starting the engine again, unchanged")
        if self._engine_agrees({}):
            return "A new engine agrees, so the fault comes with a later sync or sleep: look for stale weights or keys"
        if self.trainers_switch and self._engine_agrees(self.trainers_switch):
            return f"That follows from the fault above, and {switches.spelled(self.trainers_switch)} avoids it too"
        if rollout.shares_devices:
            log.info("trying an engine that never sleeps")
            # It has to leave room for the actor's state.
            smaller = [{"rollout.memory_fraction": rollout.memory_fraction / 2}]
            if switches.first_that_works(smaller, partial(self._engine_agrees, sleeps=False)):
                return (
                    "It loses state in its sleep, such as a table that is neither a weight nor a buffer: one that has "
                    "never slept agrees. rollout.devices avoids it, since an engine with its own devices stays awake"
                )
        options: list[switches.Overrides] = [{"rollout.eager": True}] * (not rollout.eager and not self.cut.on_cpu)
        if rollout.uses_server:
            options += [{"rollout.prefix_caching": False}] * rollout.prefix_caching
        else:
            options += switches.for_native_sampler(self.switches_in_use)
        return switches.verdict(options, switches.first_that_works(options, self._engine_agrees))

    def _diagnose_engine(self) -> None:
        where = ", ".join(one.case.name for one in self.disagreements)
        fault = f"The {self.recipe.rollout.engine} engine disagrees with the trainer on {where}"
        self.report.diagnoses.append(fault)
        self.report.diagnoses[-1] = f"{fault}. {self._engines_fault()}"
