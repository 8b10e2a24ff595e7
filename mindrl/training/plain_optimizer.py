"""AdamW over fp32 tensors that a rank holds as blocks of Hugging Face tensors: FSDP2's shards, or LoRA's adapters."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from checkpoint_convert.formats.blocks import block_folder_name, write_blocks
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.formats.megatron_folder import iteration_name
from checkpoint_convert.model_config import ModelConfig
from checkpoint_convert.regions import Region
from checkpoint_convert.source import Source
from mindrl.config.schema import RoleConfig
from mindrl.training.adamw import AdamW
from patches import Device


@dataclass(eq=False)
class Held:
    """A tensor of this rank, and the regions of Hugging Face tensors that it is made of."""

    tensor: Tensor
    # Each block's name and region, and its index in `tensor`.
    blocks: list[tuple[str, Region, Any]]
    trains: bool = False
    # The number of ranks that hold the same, and whether this is the one of them that writes it.
    copies: int = 1
    is_first: bool = True

    def views(self, like: Tensor | None = None) -> Iterator[tuple[str, Region, Tensor]]:
        """Each block's (name, region, view) in `tensor`, or in a tensor `like` it, such as its Adam moment."""
        whole = (self.tensor if like is None else like).detach()
        return ((name, region, whole[index]) for name, region, index in self.blocks)

    def fill(self, source: Source, like: Tensor | None = None) -> None:
        """Read the blocks from a checkpoint into `tensor`, or into a tensor `like` it."""
        for name, region, view in self.views(like):
            source.read_into(view, name, region)


def rank_folder(folder: Path, step: int) -> Path:
    """The folder of this rank's blocks, in the checkpoint of `step` under `folder`."""
    return folder / iteration_name(step) / block_folder_name(dist.get_rank())


def _saved_states(with_masters: bool) -> list[str]:
    kinds = ["exp_avg", "exp_avg_sq"]
    if with_masters:
        kinds.append("master")
    return kinds


class PlainOptimizer:
    """Clips and steps the `held` tensors, which are their own master weights. The backend reduces the gradients."""

    def __init__(
        self, held: Sequence[Held], gradients: Callable[[], list[Tensor]], role_config: RoleConfig, device: Device
    ) -> None:
        """`gradients()` returns the gradient of each of `held`, in order and already summed over the ranks."""
        self.held, self.gradients, self.device = held, gradients, device
        settings = role_config.optimizer
        # As in Megatron, vectors do not decay.
        tensors = [one.tensor for one in held if one.tensor.numel()]
        matrices = [tensor for tensor in tensors if tensor.dim() > 1]
        vectors = [tensor for tensor in tensors if tensor.dim() <= 1]
        groups = [{"params": matrices, "wd_mult": 1.0}, {"params": vectors, "wd_mult": 0.0}]
        groups = [group for group in groups if group["params"]]
        on_host = settings.swap_optimizer or role_config.offload.optimizer
        self.adam = AdamW(groups or [{"params": [], "wd_mult": 0.0}], settings, on_host)
        self.clip = settings.clip_grad

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Surround an update's backward passes and its `step`. The gradients are freed afterwards."""
        yield
        self.adam.zero_grad()

    @torch.no_grad()
    def step(self, lr: float, loss_is_finite: bool) -> tuple[str, float]:
        """Clip the gradients and step, unless something is not finite. All ranks call it together.

        Returns the outcome (`applied`, `non-finite loss` or `non-finite gradient`) and the gradient's norm before
        clipping.
        """
        gradients = self.gradients()
        squares = torch.zeros((), device=self.device.torch_device)
        for one, gradient in zip(self.held, gradients, strict=True):
            one.tensor.grad = gradient
            # Row by row, since one long sum in fp32 comes out low on a CPU.
            squares += torch.linalg.vector_norm(gradient, dim=-1).square().sum() / one.copies
        dist.all_reduce(squares)
        norm = math.sqrt(squares)
        if not loss_is_finite:
            return "non-finite loss", norm
        if not math.isfinite(norm):
            return "non-finite gradient", norm
        if gradients and self.clip:
            factor = self.clip / (norm + 1e-6)
            if factor < 1:
                torch._foreach_mul_(gradients, factor)
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.adam.step()
        return "applied", norm

    @contextmanager
    def _state(self, one: Held, kind: str, changing: bool = False) -> Iterator[Tensor]:
        """Lend one kind of a tensor's state, in the tensor's shape. One that does not train has zeros for moments."""
        if kind == "master":
            yield one.tensor
            return
        if one.tensor not in self.adam.state:
            yield torch.zeros((), device=one.tensor.device).expand_as(one.tensor)
            return
        with self.adam.moments[one.tensor].resident(changing):
            state = self.adam.state[one.tensor][kind]
            # An offloaded moment is gone again by the time that its file is written.
            yield state if changing or not self.adam.on_host else state.to("cpu", copy=True)

    def blocks(self, tensors: Sequence[Held], kind: str) -> Iterator[tuple[str, Region, Tensor, torch.dtype]]:
        """Yield (name, region, state, dtype to store) for the blocks of `tensors` that this rank writes.

        `kind` is `exp_avg`, `exp_avg_sq` or `master`.
        """
        for one in tensors:
            if not one.is_first:
                continue
            with self._state(one, kind) as state:
                yield from ((*block, torch.float32) for block in one.views(state))

    def save(self, folder: Path, step: int, tensors: Sequence[Held], with_masters: bool) -> None:
        """Write each kind of state as a checkpoint of its own under `folder`/optimizer, as Megatron's engine does.

        Those of `tensors` that do not train get zeros for moments.
        """
        for kind in _saved_states(with_masters):
            write_blocks(rank_folder(folder / "optimizer" / kind, step), self.blocks(tensors, kind))

    def load(
        self, folder: Path, step: int, model: ModelConfig, updates: int, with_masters: bool, partial: bool
    ) -> None:
        """Read what `save` wrote, under any layout, and go on from step number `updates`.

        With `partial`, this node may hold only its own ranks' files.
        """
        for kind in _saved_states(with_masters):
            source = open_checkpoint(folder / "optimizer" / kind / iteration_name(step), model, partial=partial)
            for one in self.held:
                if not one.tensor.numel():
                    continue
                with self._state(one, kind, changing=True) as state:
                    one.fill(source, state)
        self.adam.set_step_count(updates)
