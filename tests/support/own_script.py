"""A pretraining step as someone else would write it, with Megatron's own layers. It is imported before the patches."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

import patches
from tests.support import device_doubles


def train_a_step(worker, rank, meeting, plugins, name, switches, average, half):
    """(the loss, the gradient's norm, the kernels that were called)"""
    sys.path.append(str(plugins))
    device = patches.use_device(name, **switches)
    dist.init_process_group("nccl", store=dist.FileStore(meeting, 2), rank=rank, world_size=2)
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "activation_func": torch.nn.functional.silu}
    plain = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "add_bias_linear": False}
    precision = {"bf16": half, "params_dtype": torch.bfloat16 if half else torch.float32}
    config = TransformerConfig(**sizes, **llama, **plain, **precision, bias_activation_fusion=not switches)
    spec = get_gpt_layer_local_spec(normalization="RMSNorm")
    model = GPTModel(config, spec, 64, 16, position_embedding_type="rope").to(device.torch_device)
    random = np.random.default_rng(0)
    for parameter in model.parameters():
        parameter.detach().copy_(torch.from_numpy(random.normal(parameter.dim() == 1, 0.2, parameter.shape)))
    buffers = DistributedDataParallelConfig(
        average_in_collective=average, use_distributed_optimizer=True, grad_reduce_in_fp32=True
    )
    model = DistributedDataParallel(config, buffers, Float16Module(config, model) if half else model)
    settings = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True, **precision)
    optimizer = torch.no_grad()(get_megatron_optimizer)(settings, [model])

    tokens = torch.tensor(np.random.default_rng(rank).integers(64, size=(3, 9)), device=device.torch_device)
    mask = torch.ones(1, 1, 8, 8, dtype=torch.bool, device=device.torch_device).triu(1)
    logits = model(tokens[:, :-1], None, mask)
    assert logits.dtype == torch.float32
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    finalize_model_grads([model])
    return float(loss.detach()), float(optimizer.step()[1]), set(device_doubles.KERNEL_CALLS)
