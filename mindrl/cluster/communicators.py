"""Opens, before weights are loaded, the communicators that a role's steps use beyond those of the self-test.

NCCL and HCCL connect a group at its first use. In a step, ranks may get there minutes apart, and its buffers would take
memory that has been counted as free. For that memory's sake, no group is opened that the role does not use.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state

from mindrl.errors import RunError
from mindrl.protocol.specs import EngineSpec
from patches import Device
from patches.selftest.collectives import check_collectives


def open_group(device: Device, group: dist.ProcessGroup | None) -> None:
    if device.connects_lazily and group and group.size() > 1:
        (finding,) = check_collectives(device, group, ["all_reduce"])
        if finding.status == "FAIL":
            raise RunError(f"the all-reduce over {group.group_desc} failed its self-test: {finding.detail}")


def _open_links(device: Device, group: dist.ProcessGroup | None, is_ring: bool) -> None:
    """A send that is not batched has a communicator for its two ranks alone. One message passes down the pipeline."""
    stages = state.get_pipeline_model_parallel_group()
    ranks, token = dist.get_process_group_ranks(stages), torch.zeros(1, device=device.torch_device)
    for stage in range(len(ranks) - (not is_ring)) if device.connects_lazily else ():
        sender, receiver = ranks[stage], ranks[(stage + 1) % len(ranks)]
        if dist.get_rank() == sender:
            dist.send(token, receiver, group or stages)
        elif dist.get_rank() == receiver:
            dist.recv(token, sender, group or stages)


def _training_groups(spec: EngineSpec) -> Iterator[dist.ProcessGroup | None]:
    role, shape = spec.role_config, spec.model.shape
    trains_experts = shape.experts and (not spec.adapters or any("experts" in name for name in spec.adapters.weights))
    if trains_experts:
        yield state.get_expert_data_parallel_group()
    if role.backend != "megatron":
        return
    if spec.adapters or (shape.experts and shape.experts.sigmoid):  # their gradients; the router's bias
        yield state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    if shape.experts and role.moe.balance_loss_coef:
        yield from (state.get_tensor_and_context_parallel_group(), state.get_data_parallel_group())
    if spec.adapters:
        return
    if shape.tied and not shape.scalar_head:
        yield state.get_embedding_group(check_initialized=False)
    # The gradient's norm.
    if role.optimizer.distributed and state.get_data_parallel_world_size(with_context_parallel=True) > 1:
        yield state.get_intra_distributed_optimizer_instance_group()
    else:
        yield state.get_model_parallel_group()
        yield state.get_expert_tensor_model_pipeline_parallel_group() if shape.experts else None


def open_for_engine(device: Device, spec: EngineSpec) -> None:
    parallel = spec.role_config.parallel
    if spec.model.shape.experts and spec.role_config.backend == "megatron":
        open_group(device, state.get_expert_tensor_and_model_parallel_group())  # the dispatcher's counts
    for group in _training_groups(spec) if spec.trainable else ():
        open_group(device, group)
    if parallel.vpp > 1:
        _open_links(device, None, is_ring=True)
        if parallel.pp == 2:  # Megatron sends one way over the world's group
            _open_links(device, dist.group.WORLD, is_ring=False)


def open_for_native_sampler(device: Device) -> None:
    open_group(device, state.get_model_parallel_group())
    _open_links(device, None, is_ring=False)
