"""Runs on forked ranks: Megatron's own modules and loaders, on files that the converter wrote."""

import dataclasses
import multiprocessing
import queue
from contextlib import suppress

import torch
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer import MLATransformerConfig, TransformerConfig

from checkpoint_convert.model_config import read_model_config
from checkpoint_convert.shards import padded_vocab_size
from mindrl.config.schema import RoleConfig
from mindrl.data.packing import pack
from mindrl.models.config import gpt_config
from mindrl.models.network import Network
from mindrl.models.stream import TreeStream


def _own_file(folder, parallel):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}" * (parallel.pp > 1)
    name += f"_{parallel_state.get_expert_model_parallel_rank():03d}" * (parallel.ep > 1)
    return torch.load(folder / "iter_0000001" / name / "model_optim_rng.pt", weights_only=False, mmap=True)


@torch.no_grad()
def mindrl_logits(worker, folder, parallel, tokens):
    """mindrl's ranks, loading each file with torch and strict keys."""
    network = Network(
        read_model_config(folder), RoleConfig(parallel=parallel), torch.float32, worker.device, lambda: None
    )
    content = _own_file(folder, parallel)
    for index, chunk in enumerate(network.chunks):
        chunk.load_state_dict(content[f"model{index}" if parallel.vpp > 1 else "model"], strict=True)
    network.set_training(False)
    config, stream = network.config, TreeStream(network.config, pack([tokens.numpy()], parallel.tp))
    for chunk in network.chunks:
        if not chunk.pre_process:
            hidden = torch.empty(len(stream.tokens) // parallel.tp, 1, config.hidden_size)
            torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            chunk.set_input_tensor(hidden)
        hidden = chunk(stream)
        if not chunk.post_process:
            torch.distributed.send(hidden.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    if not chunk.post_process:
        return None
    hidden = chunk.select(hidden, torch.arange(len(tokens)))
    if config.shape.scalar_head:
        return chunk.rm_head(hidden)
    return tensor_parallel.gather_from_tensor_model_parallel_region(hidden @ chunk.head_weight.T)


class _LatentCore(torch.nn.Module):
    """Megatron's plain attention does not take latent attention's sizes."""

    def __init__(self, softmax_scale=None, **unused):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, *heads, **unused):
        query, key, value = (tensor.permute(1, 2, 0, 3) for tensor in heads[:3])
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=self.scale)
        return output.permute(2, 0, 1, 3).flatten(2)


def _stock_model(worker, folder, parallel):
    shape = read_model_config(folder).shape
    ours = gpt_config(shape, RoleConfig(parallel=parallel), torch.float32, worker.device)
    fields = {field.name: getattr(ours, field.name) for field in dataclasses.fields(TransformerConfig) if field.init}
    fields.update(sequence_parallel=False, masked_softmax_fusion=False, pipeline_model_parallel_layout=None)
    if experts := shape.experts:
        layers = [int(shape.has_experts(layer)) for layer in range(shape.layers)]
        fields.update(moe_layer_freq=1 if all(layers) else layers, moe_router_pre_softmax=not experts.normalize)
    config = TransformerConfig(**fields)
    if latent := shape.latent:
        from megatron.core.transformer import multi_latent_attention

        multi_latent_attention.HAVE_TE = False
        fields.update(multi_latent_attention=True, qk_layernorm=True, moe_router_topk_scaling_factor=experts.scale)
        sizes = {"q_lora_rank": latent.query_rank, "kv_lora_rank": latent.kv_rank, "v_head_dim": latent.value_size}
        sizes.update(qk_head_dim=latent.qk_nope_head_dim, qk_pos_emb_head_dim=latent.rope_size)
        config = MLATransformerConfig(**fields, **sizes, rope_type="rope", rotary_scaling_factor=1.0)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    for layer in spec.layer_specs if latent else ():
        layer.submodules.self_attention.submodules.core_attention = _LatentCore
    return GPTModel(
        config,
        spec,
        padded_vocab_size(shape.vocab_size, parallel.tp),
        shape.context,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        parallel_output=False,
        share_embeddings_and_output_weights=shape.tied,
        position_embedding_type="rope",
        rotary_base=shape.rope.base,
    ).eval()


@torch.no_grad()
def stock_logits(worker, folder, parallel, tokens, save_to=None):
    """Megatron's local layer spec. With `save_to`, Megatron then writes a torch_dist checkpoint of its own."""
    model = _stock_model(worker, folder, parallel)
    if (folder / "iter_0000001/.metadata").exists():
        wanted = {"model": model.sharded_state_dict()}
        content = dist_checkpointing.load(wanted, str(folder / "iter_0000001"), strict="raise_unexpected")
    else:
        content = _own_file(folder, parallel)
    model.load_state_dict(content["model"], strict=True)
    if save_to:
        _save(model, save_to)

    if not model.pre_process:
        hidden = torch.empty(len(tokens), 1, model.config.hidden_size)
        torch.distributed.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    output = model(tokens[None], None, torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).triu(1))
    if model.post_process:
        return output[0]
    torch.distributed.send(output, parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def _save(model, folder):
    multiprocessing.current_process()._config["daemon"] = False  # Megatron writes from child processes
    with suppress(ImportError):  # later releases have no such queue
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        filesystem_async._get_write_results_queue = queue.Queue
    dist_checkpointing.save({"model": model.sharded_state_dict()}, str(folder))


def reduce_transposed(worker):
    inputs = torch.ones(2, 3, requires_grad=True)
    tensor_parallel.copy_to_tensor_model_parallel_region(inputs).backward(torch.ones(3, 2).T)
    return inputs.grad.mean().item()


def router_bias_and_choice(worker):
    """Of the sampler's last layer, when both experts score alike."""
    router = worker.engines["sampler"].network.chunks[0].decoder.layers[-1].mlp.router
    with torch.no_grad():
        return router.expert_bias.tolist(), router.routing(torch.zeros(1, 2))[1][0].tolist()
