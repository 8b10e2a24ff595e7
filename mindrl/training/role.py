"""The driver's handle on a role. Stages speak in samples; only this module knows which rank gets which."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from checkpoint_convert.formats.blocks import block_folder_name
from checkpoint_convert.formats.mp_rank_writer import rank_folder_name
from checkpoint_convert.layout import Rank
from mindrl.algorithms.objectives import Objective
from mindrl.cluster.interface import Pending, WorkerGroup
from mindrl.data.batching import plan_micro_batches
from mindrl.data.sample import Sample
from mindrl.training.spec import EngineSpec, Outputs, UpdateResult


class RoleHandle:
    """Ranks are in Megatron's order: TP varies fastest, then CP, DP and PP."""

    # Whether it scores with its adapters off, as the reference.
    is_base = False
    # Of the KV cache of a native sampler that borrows its model.
    cache_tokens: int | None = None

    def __init__(self, name: str, spec: EngineSpec, workers: WorkerGroup) -> None:
        self.name, self.spec, self.workers = name, spec, workers
        self.parallel = spec.role.parallel
        self.dp = workers.size // self.parallel.replica_size
        self.shares_prefixes = True

    @property
    def layout_name(self) -> str:
        """Ranks of equal layouts write equal files."""
        if self.spec.role.backend == "fsdp2":
            return f"fsdp2 ranks={self.workers.size} ep={self.parallel.ep}"
        return str(self.parallel.layout)

    def everywhere(self, method: str, *arguments: Any) -> Pending:
        return self.workers.submit(self.name, method, [arguments] * self.workers.size)

    def scatter(self, method: str, shares: Sequence[Any], *arguments: Any) -> Pending:
        """Give each replica its share. `len(shares)` replicas divide the ranks of a stage evenly."""
        stage_size = self.workers.size // self.parallel.pp
        of_rank = [shares[rank % stage_size * len(shares) // stage_size] for rank in range(self.workers.size)]
        return self.workers.submit(self.name, method, [(share, *arguments) for share in of_rank])

    def first_replica(self) -> list[int]:
        stage_size = self.workers.size // self.parallel.pp
        return [rank for rank in range(self.workers.size) if rank % stage_size < self.parallel.tp * self.parallel.cp]

    def rank_folders(self) -> list[str]:
        """The folder that holds each rank's weights."""
        if self.spec.role.backend == "fsdp2":
            return [block_folder_name(rank) for rank in range(self.workers.size)]
        layout, stage_size = self.parallel.layout, self.workers.size // self.parallel.pp
        return [
            rank_folder_name(layout, Rank(rank % layout.tp, rank // stage_size, rank // layout.etp % layout.ep))
            for rank in range(self.workers.size)
        ]

    def _dispatch(self, method: str, samples: Sequence[Sample], *arguments: Any) -> tuple[list[int], Pending]:
        """The call, and the order in which its outputs will come."""
        # The interleaved schedule takes micro-batches in rounds of one per stage.
        multiple = self.parallel.pp if self.parallel.vpp > 1 else 1
        budget, hidden_size = self.spec.token_budget, self.spec.model.shape.hidden_size
        plan = plan_micro_batches(
            samples, self.dp, budget, hidden_size, multiple, self.shares_prefixes, self.spec.smaller_budgets
        )
        shares = [[[samples[index] for index in batch] for batch in batches] for batches in plan]
        order = [index for batches in plan for batch in batches for index in batch]
        return order, self.scatter(method, shares, *arguments)

    def score(self, samples: Sequence[Sample]) -> Callable[[], list[Outputs]]:
        """Start a forward pass. The function returned waits for it, so that roles can work at the same time."""
        order, pending = self._dispatch("score", [sample.for_engine() for sample in samples], self.is_base)
        return lambda: _in_order(order, [part for part in pending.result() if part is not None])

    def update(self, samples: Sequence[Sample], objective: Objective, lr: float) -> Callable[[], UpdateResult]:
        """Start one optimizer step. The objective sees all the samples' columns."""
        order, pending = self._dispatch("update", samples, objective, list(samples[0].columns) if samples else [], lr)

        def wait() -> UpdateResult:
            results = [result for result in pending.result() if result is not None]
            statistics = Counter[str]()
            for result in results:
                statistics.update(result.statistics)
            outputs = _in_order(order, [result.outputs for result in results])
            return UpdateResult(outputs, dict(statistics), results[0].grad_norm, results[0].outcome)

        return wait


def _in_order(order: list[int], by_replica: list[list[Outputs]]) -> list[Outputs]:
    found = dict(zip(order, (outputs for replica in by_replica for outputs in replica), strict=True))
    return [found[index] for index in range(len(order))]
