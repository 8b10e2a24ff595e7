"""Whole runs, from a checked recipe: training, and gathering a checkpoint."""

import errno
import logging
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import fmean

from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_config import read_json
from mindrl.cluster.connect import connect
from mindrl.config.checks import no_effect, recipe_warnings
from mindrl.config.loading import recipe_yaml
from mindrl.config.models import parse_role_model, role_adapters
from mindrl.config.placement import Pool
from mindrl.config.schema import Recipe
from mindrl.config.secrets import Secrets
from mindrl.errors import InputError, WorkerError
from mindrl.planning.hardware import choose_hardware
from mindrl.planning.plan import estimator_for, memory_warnings
from mindrl.planning.text import by_reason
from mindrl.reporting import console
from mindrl.reporting.run_folder import RunFolder
from mindrl.reporting.trackers import Trackers
from mindrl.stages.clearing import clear_the_way
from mindrl.stages.exporting import export_policy, is_exported
from mindrl.stages.inputs import Inputs
from mindrl.stages.loop import Loop
from mindrl.stages.resuming import check_inputs, choose_checkpoint, offering_an_earlier_checkpoint, starting_state
from mindrl.stages.roles import locate_all, start_roles
from mindrl.stages.saving import Saver
from mindrl.stages.unrecorded_runs import adopt_unrecorded_files
from mindrl.training.checkpoints import complete_checkpoints, find_checkpoint

log = logging.getLogger("mindrl")


def _run_dir(recipe: Recipe) -> Path:
    """Absolute, since the user's code may change the working directory. Separate nodes each have their own."""
    path = Path(recipe.run.dir or "").expanduser()
    return path if recipe.cluster.address and recipe.cluster.no_shared_storage else path.absolute()


def _notices(inputs: Inputs, device: str, pools: list[Pool]) -> list[str]:
    recipe = inputs.recipe
    idle = {} if recipe.provenance.rehearses else no_effect(recipe, device, sum(pool.devices for pool in pools))
    notices = [line.replace(": ", " has no effect: ", 1) for line in by_reason(idle)]
    if inputs.models["actor"].fields.get("attention_dropout"):
        notices.append("the model's attention_dropout has no effect: dropout is always 0")
    if (recipe.cluster.hardware or device == "cpu") and not recipe.cluster.address:
        hardware = choose_hardware(recipe, "cpu" if device == "cpu" else None)
        notices += memory_warnings(estimator_for(recipe, inputs.models, hardware), pools)
    return notices + recipe_warnings(recipe)


def _check_replay(inputs: Inputs) -> None:
    recipe, replay = inputs.recipe, inputs.replay
    if replay and len(replay.steps) < (recipe.run.steps or 0):
        raise InputError(
            f"run.steps is {recipe.run.steps}, but {recipe.rollout.path} holds {len(replay.steps)} step(s)"
        )
    if replay and recipe.correction != "none" and not replay.has_logprobs:
        raise InputError(f"algorithm.importance.correction needs logprobs on every line of {recipe.rollout.path}")


@contextmanager
def _pointing_to(logs: Path) -> Iterator[None]:
    """For a failure that names no rank."""
    try:
        yield
    except WorkerError as error:
        if not error.log and logs.is_dir():
            error.log = logs
        raise


@contextmanager
def _naming_a_full_disk(run: Path) -> Iterator[None]:
    """For a failed write that nothing has named more closely."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(run)
        raise


def _attempt(recipe: Recipe, run: Path, resume: str, started: list[bool]) -> None:
    """`started` gains an item once the run's folder is this run's."""
    folder = RunFolder(run)
    with ExitStack() as stack:
        log_file = stack.enter_context(console.to_file(Secrets(recipe).hidden))
        stack.enter_context(_pointing_to(folder.worker_logs))
        stack.enter_context(_naming_a_full_disk(run))
        inputs = Inputs(recipe, True, stack)
        cluster, device, pools = connect(recipe, inputs.roles, stack)
        checkpoint = choose_checkpoint(folder, resume)
        stack.enter_context(offering_an_earlier_checkpoint(checkpoint))
        state = starting_state(inputs, checkpoint)
        inputs.read_models()
        inputs.read_prompts()
        _check_replay(inputs)
        stack.enter_context(folder.locked())
        check_inputs(inputs, cluster, checkpoint, state)
        adopt_unrecorded_files(folder)
        if checkpoint and state.step >= (recipe.run.steps or 0):
            if not is_exported(folder, checkpoint):
                clear_the_way(folder, recipe, checkpoint, state.step, cluster, is_restart=bool(started))
            export_policy(checkpoint, folder, inputs, cluster)
            log.info("trained nothing: %s has %d steps already; raise run.steps to continue", checkpoint, state.step)
            return

        weights = locate_all(inputs, cluster, checkpoint)
        clear_the_way(folder, recipe, checkpoint, state.step, cluster, is_restart=bool(started))
        started.append(True)
        log_file.path = folder.record.claim(folder.log_file)
        cluster.keep_logs(folder.worker_logs, folder.record.claim)
        folder.write_recipe(recipe_yaml(recipe))
        for notice in _notices(inputs, device.name, pools):
            log.warning("%s", notice)
        log.info(
            "%s in %s, %s", recipe.stage, folder.path, f"resuming from {checkpoint}" if checkpoint else "from the start"
        )
        roles = start_roles(inputs, cluster, device, pools, weights, state, checkpoint, training=True)
        trackers = stack.enter_context(closing(Trackers(recipe, folder, state.step)))
        Loop(inputs, roles, state, folder, Saver(folder.path, inputs, roles, cluster), trackers).run()
        export_policy(complete_checkpoints(folder.path)[-1], folder, inputs, cluster)


def _summarize(folder: RunFolder) -> None:
    rows = folder.metrics()
    if rewards := [row["reward/mean"] for row in rows if "reward/mean" in row]:
        window = min(5, len(rewards))
        log.info("reward: %.3f in the first step, %.3f over the last %d", rewards[0], fmean(rewards[-window:]), window)
    if len(evaluated := [row for row in rows if "eval/accuracy" in row]) > 1:
        before, after = ((row["eval/accuracy"], row["step"]) for row in (evaluated[0], evaluated[-1]))
        log.info("accuracy: %.3f at step %d, %.3f at step %d", *before, *after)
    log.info("the trained model is in %s", folder.path / "hf")
    log.info("for its curves and responses: mindrl report %s", shlex.quote(str(folder.path)))


def run_training(recipe: Recipe) -> Path:
    run, started = _run_dir(recipe), list[bool]()
    for restarts_left in reversed(range(recipe.run.max_restarts + 1)):
        # `never` is about earlier runs, not about this one's own checkpoints.
        resume = "auto" if started and recipe.run.resume == "never" else recipe.run.resume
        try:
            _attempt(recipe, run, resume, started)
            break
        except WorkerError as error:
            if not restarts_left:
                raise
            log.warning("%s; restarting from the last checkpoint (%d more restarts allowed)", error, restarts_left - 1)
    _summarize(RunFolder(run))
    as_given = Path(recipe.run.dir or "").expanduser()
    return as_given if as_given.absolute() == run else run


def gather_checkpoint(recipe: Recipe) -> Path:
    """Bring every node's files of a checkpoint to this one."""
    chosen = _run_dir(recipe) if recipe.run.resume in ("auto", "never") else Path(recipe.run.resume).expanduser()
    checkpoint = find_checkpoint(chosen)
    with ExitStack() as stack:
        connect(recipe, recipe.roles(), stack)[0].gather(checkpoint, ["*"])
    model = parse_role_model(recipe, "actor", read_json(checkpoint / "config.json"), checkpoint)
    open_checkpoint(checkpoint, adapters.model if (adapters := role_adapters(recipe, "actor", model)) else model)
    return checkpoint
