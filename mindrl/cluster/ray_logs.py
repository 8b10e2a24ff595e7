"""Reading the spools of another node. An actor of its own does it, since it must outlive the workers."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mindrl.config.schema import Recipe
from mindrl.reporting.spool import SpoolReader

_PATIENCE_SECONDS = 20


class RemoteReader:
    """The `Reader` of the spools on a Ray node. A slow or lost node gives no text, and no error."""

    def __init__(self, node: str, recipe: Recipe, spools: list[Path]) -> None:
        placed = NodeAffinitySchedulingStrategy(node, soft=False)
        self.actor: Any = ray.remote(SpoolReader).options(num_cpus=0, scheduling_strategy=placed).remote(recipe, spools)
        self.asked: Any = None

    def read(self, to_the_end: bool) -> list[tuple[Path, str, str]]:
        try:
            self.asked = self.asked or self.actor.read.remote(to_the_end)
            found = ray.get(self.asked, timeout=_PATIENCE_SECONDS)
        except ray.exceptions.GetTimeoutError:
            return []  # the next call waits for the same answer
        except ray.exceptions.RayError:
            found = []  # the node is lost, which its workers' calls report
        self.asked = None
        return found

    def close(self) -> None:
        if not self.asked:
            with suppress(ray.exceptions.RayError):
                ray.get(self.actor.close.remote(), timeout=_PATIENCE_SECONDS)
        ray.kill(self.actor)
