"""The roles of a cut recipe, started as a run starts them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindrl.cluster.connect import connect
from mindrl.cluster.interface import Cluster
from mindrl.config.schema import Recipe
from mindrl.stages.inputs import Inputs
from mindrl.stages.resuming import starting_state
from mindrl.stages.roles import locate_all, start_roles
from mindrl.training.checkpoints import RunState, read_state
from mindrl.training.role import RoleHandle


@dataclass
class Session:
    inputs: Inputs
    cluster: Cluster
    roles: dict[str, RoleHandle]
    state: RunState

    def on_ranks(self, role: str, function: Any, *arguments: Any) -> list[Any]:
        workers = self.roles[role].workers
        return workers.submit(None, "apply", [(function, *arguments)] * workers.size).result()


@contextmanager
def started(
    recipe: Recipe, logs: Path, checkpoint: Path | None = None, loads_weights: bool = True, engine_sleeps: bool = True
) -> Iterator[Session]:
    with ExitStack() as stack:
        inputs = Inputs(recipe.model_copy(deep=True), True, stack)
        cluster, device, pools = connect(recipe, inputs.roles, stack)
        cluster.keep_logs(logs)
        if not engine_sleeps:
            # The pools are settled, so it stays on the actor's devices, and only believes that they are its own.
            inputs.recipe.rollout.devices = recipe.actor.devices
        state = read_state(checkpoint) if checkpoint else starting_state(inputs, None)
        inputs.read_models()
        inputs.read_prompts()
        weights = locate_all(inputs, cluster, checkpoint) if loads_weights else {}
        roles = start_roles(inputs, cluster, device, pools, weights, state, checkpoint, training=True)
        yield Session(inputs, cluster, roles, state)
