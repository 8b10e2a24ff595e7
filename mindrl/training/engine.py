"""One rank of one role. `mindrl.protocol.engines` describes the methods that the driver calls."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.adapters import read_peft
from checkpoint_convert.formats.blocks import write_blocks
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_files import find_model
from checkpoint_convert.regions import Region
from checkpoint_convert.source import Source
from mindrl.algorithms.objectives import Objective
from mindrl.planning.flops import Work
from mindrl.protocol.engines import MicroBatches, TrainingEngine
from mindrl.protocol.results import Outputs, UpdateResult, Usage
from mindrl.protocol.specs import EngineSpec
from mindrl.training.lora.adapters import Adapters
from mindrl.training.micro_batch import MicroBatch
from mindrl.training.plain_optimizer import PlainOptimizer, rank_folder
from mindrl.training.synced_weights import SyncedWeights
from patches import Device


class Engine(SyncedWeights, TrainingEngine):
    """What the backends share. A backend builds `network` and `optimizer`, and runs micro-batches through them."""

    network: Any
    optimizer: Any
    # One rank of each replica answers for it; the others computed the same.
    reports: bool

    def __init__(self, spec: EngineSpec, device: Device) -> None:
        self.spec, self.device = spec, device
        self.adapters: Adapters | None = None

    @abstractmethod
    def _run(self, batches: list[MicroBatch], objective: Objective | None, columns: Sequence[str]) -> UpdateResult:
        """Run the micro-batches forward and backward, accumulating gradients; or forward only, without an objective."""

    @abstractmethod
    def _save(self, folder: Path, step: int) -> dict[str, float] | None:
        """Write this rank's weights and optimizer state. Returns the loss scaler's state, if there is one."""

    @abstractmethod
    def _load_optimizer(self, folder: Path, step: int, saved: dict[str, Any], partial: bool) -> None:
        """Load the optimizer state of a run without adapters. With `partial`, a node may hold only its own files."""

    def _resident(self, changing: bool = False) -> AbstractContextManager[None]:
        """Keep offloaded weights on the device during the block. `changing` says that it writes to them."""
        return nullcontext()

    @abstractmethod
    def for_sampling(self) -> AbstractContextManager[None]:
        """Lend `network` to the native sampler, with its weights whole and on the device."""

    def packing_unsupported_reason(self) -> str | None:
        return None

    def _source(self) -> Source | None:
        """Open the checkpoint that the weights start from. A sampler's engine has none."""
        weights = self.spec.weights
        if not weights:
            return None
        layout = None
        if weights.partial and self.spec.role_config.backend == "megatron":
            layout = self.spec.role_config.parallel.layout
        folder = find_model(weights.location)
        return open_checkpoint(
            folder, weights.model, node_layout=layout, partial=weights.partial, recipe_layout=weights.layout
        )

    def _add_adapters(self, weights: Collection[str]) -> Adapters:
        """Make or load the LoRA adapters of this rank's `weights`, by Hugging Face name, and their optimizer."""
        spec, location = self.spec, self.spec.adapters_location
        assert spec.adapters
        self.adapters = adapters = Adapters(spec.adapters, weights, self.device, spec.seed, spec.trainable)
        held = list(adapters.held.values())
        if location:
            if location.name.startswith("iter_"):  # one of our checkpoints
                source = open_checkpoint(location, spec.adapters.model)
            else:
                _, source = read_peft(location, spec.model)
            for one in held:
                name, _, _ = one.blocks[0]
                if name in source:
                    one.fill(source)
        if spec.trainable:
            self.optimizer = PlainOptimizer(held, adapters.all_reduced_gradients, spec.role_config, self.device)
        return adapters

    def _batches(self, micro_batches: MicroBatches, with_routes: bool = True) -> list[MicroBatch]:
        return [
            MicroBatch(samples, self.network, with_routes and self.spec.replays_routes) for samples in micro_batches
        ]

    def _all_reduce(self, value: float, group: dist.ProcessGroup | None = None) -> float:
        """The sum of a number over `group`, or over all ranks. It waits for the device."""
        total = torch.tensor(float(value), device=self.device.torch_device)
        dist.all_reduce(total, group=group)
        return float(total)

    @torch.no_grad()
    def score(self, micro_batches: MicroBatches, as_base: bool = False) -> list[Outputs] | None:
        adapters_off = self.adapters.off() if as_base and self.adapters else nullcontext()
        with self._resident(), adapters_off:
            result = self._run(self._batches(micro_batches, with_routes=not as_base), None, ())
        return result.outputs if self.reports else None

    def update(
        self, micro_batches: MicroBatches, objective: Objective, columns: list[str], lr: float
    ) -> UpdateResult | None:
        with self._resident(changing=not self.adapters), self.optimizer.accumulating():
            result = self._run(self._batches(micro_batches), objective, columns)
            # Times zero, a finite loss gives 0 and any other NaN, which then reaches every rank.
            loss_is_finite = self._all_reduce(result.statistics.get("loss", 0.0) * 0) == 0
            outcome, norm = self.optimizer.step(lr, loss_is_finite)
        return replace(result, outcome=outcome, grad_norm=norm) if self.reports else None

    def optimizer_blocks(self, kind: str) -> Iterator[tuple[str, Region, Tensor]]:
        """Yield (Hugging Face name, region, tensor) for one kind of state of this rank's trained weights.

        `kind` is `exp_avg`, `exp_avg_sq` or `master`. All ranks must go through to the end, since it may all-reduce.
        """
        blocks = self.optimizer.blocks(self.optimizer.held, kind)
        return ((name, region, tensor) for name, region, tensor, _ in blocks)

    def save(self, folder: Path, step: int) -> dict[str, float] | None:
        """With LoRA, only the adapters and their moments are written, since nothing else has changed."""
        if not self.adapters:
            return self._save(folder, step)
        held = list(self.adapters.held.values())
        blocks = ((*block, torch.float32) for one in held if one.is_first for block in one.views())
        write_blocks(rank_folder(folder, step), blocks)
        self.optimizer.save(folder, step, held, with_masters=False)
        return None

    def _saved_dtype(self) -> torch.dtype:
        """The dtype of the run that saved the checkpoint which the weights came from."""
        assert self.spec.weights
        fields = self.spec.weights.model.fields
        return getattr(torch, fields.get("dtype") or fields["torch_dtype"])

    def load_optimizer(self, folder: Path, step: int, saved: dict[str, Any]) -> None:
        assert self.spec.weights
        if self.spec.adapters:
            self.optimizer.load(
                folder, step, self.spec.adapters.model, saved["applied_updates"], with_masters=False, partial=False
            )
        else:
            self._load_optimizer(folder, step, saved, self.spec.weights.partial)

    def close(self) -> None:
        pass

    def take_usage(self) -> Usage:
        work, self.network.work = self.network.work, Work()
        return Usage(work, self.device.memory(), self.device.peak_memory(), tuple(self.device.notices))
