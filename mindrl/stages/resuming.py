"""Where a run starts: afresh, or from a checkpoint."""

import logging
from pathlib import Path

from mindrl.cluster.interface import Cluster
from mindrl.config.loading import refuse
from mindrl.config.placement import TRAINED
from mindrl.config.resuming import changes, unsound_changes
from mindrl.config.secrets import stored_values
from mindrl.errors import InputError
from mindrl.reporting.run_folder import OUTPUTS, RunFolder
from mindrl.stages.inputs import Inputs
from mindrl.training.checkpoints import RunState, complete_checkpoints, find_checkpoint, read_state

log = logging.getLogger("mindrl")


def choose_checkpoint(folder: RunFolder, resume: str) -> Path | None:
    last = next(reversed(complete_checkpoints(folder.path)), None)
    if resume in ("auto", "never"):
        return last if resume == "auto" else None
    # The same command, run again, goes on from where it got to, and not from where it began.
    if last and read_state(last).recipe["run"]["resume"] == resume:
        return last
    return find_checkpoint(Path(resume).expanduser())


def starting_state(inputs: Inputs, checkpoint: Path | None) -> RunState:
    recipe = inputs.recipe
    if checkpoint is None:
        roles = {name: {"applied_updates": 0} for name in inputs.roles if name in TRAINED}
        state = RunState(roles=roles, kl_coef=recipe.algorithm.kl_coef, data_fingerprint=inputs.fingerprint())
    else:
        state = read_state(checkpoint)
        problems = unsound_changes(state.recipe, recipe)
        if not problems and state.data_fingerprint != inputs.fingerprint():
            problems.append(
                "data.train has other prompts, so the position in the data would mean something else; "
                f"the run read {state.recipe['data']['train']}"
            )
        refuse(f"cannot resume {checkpoint} (for a new run, set run.dir, or run.resume=never)", problems)
        changed = changes(state.recipe, recipe)
        for key, change in changed.items():
            log.info("changed since the checkpoint: %s %s", key, change)
        decays = any(r.optimizer.schedule != "constant" and not r.optimizer.decay_steps for r in inputs.roles.values())
        if "run.steps" in changed and decays:
            log.warning("the learning rate now decays over the new run.steps; optimizer.decay_steps would fix its end")
        if "algorithm.kl_coef" in changed or not recipe.algorithm.kl_target:
            state.kl_coef = recipe.algorithm.kl_coef
    state.recipe = stored_values(recipe)
    return state


def clear_the_way(folder: RunFolder, inputs: Inputs, checkpoint: Path | None, step: int, cluster: Cluster) -> None:
    """Make the run's folder end at `step`. Another run's results are moved, never deleted."""
    own = [path.resolve() for path in complete_checkpoints(folder.path)]
    if checkpoint and checkpoint.resolve() in own:
        if checkpoint.resolve() != own[-1]:
            folder.set_aside(cluster.move, keep_through=checkpoint)
        folder.rewind(step)
        return
    recipe = inputs.recipe
    read = [weights.location for weights in inputs.weights.values()] + [recipe.rollout.path or ""] * recipe.replays
    for location in read:
        if any(Path(location).resolve().is_relative_to((folder.path / name).resolve()) for name in OUTPUTS):
            raise InputError(f"{location} is inside the run's own folder, which starts afresh; set run.dir to another")
    folder.set_aside(cluster.move)
