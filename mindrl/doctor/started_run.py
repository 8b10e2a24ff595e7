"""The roles of a cut recipe, started as a run starts them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from typing_extensions import Unpack

from mindrl.checkpoints.state import read_state
from mindrl.cluster.role_handle import RoleHandle
from mindrl.cluster.worker import Worker
from mindrl.config.schema import Recipe
from mindrl.driver.roles import locate_weights, start_roles
from mindrl.driver.session import Session, open_session
from mindrl.protocol.calls import Arguments, Result, on_workers
from mindrl.protocol.worker import WorkerInterface
from mindrl.roles import Role


@dataclass
class StartedRun:
    """A session whose roles are up on their ranks."""

    session: Session
    roles: dict[Role, RoleHandle]

    def on_ranks(
        self, role: Role, function: Callable[[Worker, Unpack[Arguments]], Result], *arguments: Unpack[Arguments]
    ) -> list[Result]:
        """Call a module's function on each of a role's ranks, with the worker first. Returns each rank's result."""
        return on_workers(self.roles[role].workers).call(WorkerInterface.apply, function, arguments).result()


@contextmanager
def started(
    recipe: Recipe, logs: Path, checkpoint: Path | None = None, loads_weights: bool = True, engine_sleeps: bool = True
) -> Iterator[StartedRun]:
    """Keep the recipe's roles up within the block, resumed from `checkpoint` whatever its own recipe was.

    The workers' logs go to `logs`. Without `loads_weights` the caller fills the weights in, and without `engine_sleeps`
    a colocated engine stays awake.
    """
    with ExitStack() as stack:
        state = read_state(checkpoint) if checkpoint else None
        session = open_session(recipe.model_copy(deep=True), stack, checkpoint=checkpoint, state=state)
        session.cluster.keep_logs(logs)
        if not engine_sleeps:
            # The pools are settled, so it stays on the actor's devices, and only believes that they are its own.
            session.inputs.recipe.rollout.devices = recipe.actor.devices
        yield StartedRun(session, start_roles(session, locate_weights(session) if loads_weights else {}))
