"""What the commands do, for Python programs."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindrl.config.schema import Recipe


def train(recipe: str | Path, /, **overrides: Any) -> Path:
    """Train, and return the run's folder.

    `recipe` is a YAML path or a bundled name. An override is a section, as in `run={"steps": 3}`,
    or a dotted key, as in `**{"run.steps": 3}`.
    """
    return _run("run_training", _load(recipe, overrides, training=True))


def evaluate(recipe: str | Path, /, **overrides: Any) -> dict[str, float]:
    """Evaluate `model.path` on `data.eval`, and return the metrics."""
    return _run("run_evaluation", _load(recipe, overrides, training=False))


def gather(recipe: str | Path, /, **overrides: Any) -> Path:
    """Bring a run's last checkpoint from nodes that share no storage to this one, and return its folder."""
    return _run("gather_checkpoint", _load(recipe, overrides, training=True))


def _load(name: str | Path, overrides: Mapping[str, Any], training: bool) -> "Recipe":
    from mindrl.config.checks import recipe_problems
    from mindrl.config.loading import find_recipe, load_recipe, refuse

    path = find_recipe(str(name))
    recipe = load_recipe(path, overrides)
    refuse(path, recipe_problems(recipe, training))
    return recipe


def _run(function: str, recipe: "Recipe") -> Any:
    from checkpoint_convert import CheckpointError
    from mindrl.errors import InputError
    from mindrl.host import environment

    # Before torch is imported, since this process may be a worker itself.
    with environment(recipe.cluster.env):
        from mindrl.reporting.console import to_console
        from mindrl.stages import runs
        from patches import DeviceError

        try:
            with to_console():
                return getattr(runs, function)(recipe)
        except (CheckpointError, DeviceError) as error:
            raise InputError(str(error)) from None
