"""One rank of one role. The driver calls these methods on every rank, each with its own share of the samples."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_files import find_model
from checkpoint_convert.regions import Region, full, within
from mindrl.algorithms.objectives import Objective
from mindrl.data.sample import Sample
from mindrl.models.network import Network
from mindrl.planning.flops import Work
from mindrl.rollout.decoder import Decoder
from mindrl.rollout.requests import PASSES_PER_CALL, Request, Response, SamplingSettings
from mindrl.rollout.sync.stream import Blocks, Bucket
from mindrl.training import rank_files
from mindrl.training.freezing import is_frozen
from mindrl.training.micro_batch import MicroBatch
from mindrl.training.offload import Offloadable
from mindrl.training.optimizer import Optimizer
from mindrl.training.spec import EngineSpec, Outputs, UpdateResult, Usage
from patches import Device

MicroBatches = Sequence[Sequence[Sample]]


class MegatronEngine:
    def __init__(self, spec: EngineSpec, device: Device, on_progress: Callable[[], None]) -> None:
        self.spec, self.device = spec, device
        self.network = network = Network(spec.model, spec.role, getattr(torch, spec.dtype), device, on_progress)
        if weights := spec.weights:
            node_layout = network.layout if weights.partial else None
            network.load(open_checkpoint(find_model(weights.location), weights.model, node_layout=node_layout))
        for shard, tensor in network.all_tensors():
            if not spec.weights:
                tensor.detach().zero_()  # a sync leaves the vocabulary's padding as it is
            if not spec.trainable or is_frozen(shard, spec.role.freeze):
                tensor.requires_grad_(False)
        if spec.trainable:
            self.optimizer = Optimizer(network, spec.role)
        self.parameters = Offloadable((tensor for _, tensor in network.all_tensors()), spec.role.offload.parameters)
        self.decoder: Decoder | None = None
        # One rank of each replica answers for it; the others computed the same.
        self.reports = (
            network.chunks[-1].post_process and network.rank.tp == parallel_state.get_context_parallel_rank() == 0
        )

    def _run(self, batches: list[MicroBatch], objective: Objective | None, columns: Sequence[str]) -> UpdateResult:
        """Megatron's schedule over the micro-batches; forward only, without an objective."""
        result, sums = UpdateResult(), Counter[str]()

        def forward_step(iterator: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Callable[..., Any]]:
            batch = next(iterator)
            stream = batch.stream()

            def finish(hidden: Tensor) -> tuple[Tensor, Tensor, None]:
                outputs = batch.outputs(hidden, stream, self.spec.temperature)
                result.outputs += batch.by_sample(outputs)
                loss = hidden.new_zeros(())
                if objective:
                    loss, statistics = objective({**batch.columns(columns, stream), **outputs})
                    sums.update({name: float(value.detach()) for name, value in {**statistics, "loss": loss}.items()})
                return loss, hidden.new_zeros((), dtype=torch.int), None

            return model(stream), finish

        self.network.set_training(objective is not None)
        models = self.optimizer.models if objective else self.network.chunks
        if batches:
            get_forward_backward_func()(
                forward_step_func=forward_step,
                data_iterator=[iter(batches) for _ in models],
                model=models,
                num_microbatches=len(batches),
                seq_length=1,  # stages tell each other their shapes
                micro_batch_size=1,
                forward_only=objective is None,
            )
        result.statistics = dict(sums)
        return result

    def _batches(self, micro_batches: MicroBatches) -> list[MicroBatch]:
        return [MicroBatch(samples, self.network, self.spec.replays_routes) for samples in micro_batches]

    def _sum(self, value: float, group: dist.ProcessGroup | None = None) -> float:
        total = torch.tensor(float(value), device=self.device.torch_device)
        dist.all_reduce(total, group=group)
        return float(total)

    @torch.no_grad()
    def score(self, micro_batches: MicroBatches) -> list[Outputs] | None:
        with self.parameters.resident():
            result = self._run(self._batches(micro_batches), None, ())
        return result.outputs if self.reports else None

    def update(
        self, micro_batches: MicroBatches, objective: Objective, columns: list[str], lr: float
    ) -> UpdateResult | None:
        batches = self._batches(micro_batches)
        if coef := self.spec.role.moe.balance_loss_coef:
            # Megatron weights this loss by each micro-batch's tokens, and leaves the division to us.
            tokens = self._sum(
                sum(len(batch.packed.tokens) for batch in batches), parallel_state.get_data_parallel_group()
            )
            self.network.config.moe_aux_loss_coeff = coef / max(tokens, 1)
        with self.parameters.resident(changing=True), self.optimizer.accumulating():
            result = self._run(batches, objective, columns)
            loss_is_finite = self._sum(result.statistics.get("loss", 0.0) * 0) == 0
            outcome, norm = self.optimizer.step(lr, loss_is_finite)
        return replace(result, outcome=outcome, grad_norm=norm) if self.reports else None

    def start_sampling(self, requests: list[Request], settings: SamplingSettings) -> None:
        if self.decoder is None:
            self.parameters.acquire()
            self.decoder = Decoder(self.network, self.spec.token_budget // self.spec.role.parallel.cp)
        self.decoder.submit(requests, settings)

    def sample(self) -> list[Response]:
        assert self.decoder
        responses = self.decoder.advance(PASSES_PER_CALL)
        return responses if self.decoder.draws_tokens else []

    def pause(self) -> list[Response]:
        assert self.decoder
        responses = self.decoder.pause()
        return responses if self.decoder.draws_tokens else []

    def stop_sampling(self) -> None:
        self.decoder = None
        self.parameters.release()

    @contextmanager
    def blocks(self) -> Iterator[Blocks]:
        with self.parameters.resident():
            found = defaultdict(list)
            for shard, tensor in self.network.all_tensors():
                for block in shard.blocks:
                    found[block.name].append((block.region, shard.view(tensor.detach(), block)))
            yield found

    def offered_blocks(self) -> list[tuple[str, Region]]:
        shards = [shard for shard, _ in self.network.all_tensors() if rank_files.holds_first_copy(self.network)]
        return [(block.name, block.region) for shard in shards for block in shard.blocks]

    def load_weights(self, buckets: Iterator[Bucket], version: int) -> None:
        with self.blocks() as own:
            for bucket in buckets:
                for name in bucket.keys() & own.keys():
                    for region, view in own[name]:
                        view.copy_(bucket[name][within(region, full(bucket[name].shape))])

    def save(self, folder: Path, step: int) -> dict[str, float] | None:
        """Returns the loss scaler's state, if there is one."""
        with self.parameters.resident():
            rank_files.save_rank(self.network, self.optimizer, folder, step)
        return self.optimizer.loss_scale_state()

    def load_optimizer(self, folder: Path, step: int, saved: dict[str, Any]) -> None:
        assert self.spec.weights
        with self.parameters.resident(changing=True):
            rank_files.load_optimizer_state(self.network, self.optimizer, folder, step, self.spec.weights.partial)
        self.optimizer.set_step_count(saved["applied_updates"])
        self.optimizer.set_loss_scale_state(saved["loss_scale"])

    def take_usage(self) -> Usage:
        work, self.network.work = self.network.work, Work()
        return Usage(work, self.device.memory(), self.device.peak_memory(), tuple(self.device.notices))
