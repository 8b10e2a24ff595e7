"""The calls that a role's engine answers on each rank."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mindrl.algorithms.objectives import Objective
from mindrl.data.sample import Sample
from mindrl.protocol.results import Outputs, UpdateResult, Usage
from mindrl.protocol.weight_sync import WeightReceiver, WeightSender

# A data parallel replica's share of a batch.
MicroBatches = Sequence[Sequence[Sample]]


class RoleEngine(WeightReceiver):
    """What every engine has, whether it trains or generates."""

    @abstractmethod
    def take_usage(self) -> Usage:
        """The work done since the last call, and the memory in use."""

    @abstractmethod
    def close(self) -> None:
        """Let go of what the garbage collector cannot."""


class TrainingEngine(RoleEngine, WeightSender):
    """A rank's shard of a model, on Megatron or FSDP2, and of its optimizer if the role is trained.

    All ranks of a data parallel replica get the same micro-batches. One returns the result, and the others None.
    """

    @abstractmethod
    def score(self, micro_batches: MicroBatches, as_base: bool) -> list[Outputs] | None:
        """Make a forward pass, and return each sample's outputs. `as_base` turns the LoRA adapters off."""

    @abstractmethod
    def update(
        self, micro_batches: MicroBatches, objective: Objective, columns: list[str], lr: float
    ) -> UpdateResult | None:
        """Accumulate the gradient of `objective`, which reads the samples' `columns`, and step the optimizer."""

    @abstractmethod
    def save(self, folder: Path, step: int) -> dict[str, float] | None:
        """Write this rank's weights and optimizer state. Returns the loss scaler's state, if there is one."""

    @abstractmethod
    def load_optimizer(self, folder: Path, step: int, saved: dict[str, Any]) -> None:
        """Load the optimizer state of a checkpoint. `saved` is the role's entry in its state.json."""

    @abstractmethod
    def packing_unsupported_reason(self) -> str | None:
        """Why the model needs padded sequences, or None if it takes packed ones."""
