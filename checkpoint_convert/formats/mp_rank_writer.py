"""Writes `iter_N/mp_rank_TT[_PPP][_EEE]/model_optim_rng.pt`."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from checkpoint_convert.dialect import Dialect
from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.files.streaming import create_streaming
from checkpoint_convert.files.torch_file import write_torch_file
from checkpoint_convert.layout import Layout, Rank
from checkpoint_convert.shape import ModelShape
from checkpoint_convert.shards import padded_vocab_size

RANK_FILE = "model_optim_rng.pt"


def rank_folder_name(layout: Layout, rank: Rank, tp_extends_ep: bool = False) -> str:
    """With MindSpeed's `tp_extends_ep`, the last field counts whole TP groups of expert shards."""
    group = layout.tp if tp_extends_ep else 1
    name = f"mp_rank_{rank.tp:02d}"
    if layout.pp > 1:
        name += f"_{rank.pp:03d}"
    if layout.ep > group:
        name += f"_{rank.ep // group:03d}"
    return name


def megatron_arguments(shape: ModelShape, layout: Layout, dialect: Dialect) -> dict[str, Any]:
    """The arguments that Megatron programs compare with their own when they load a checkpoint."""
    return {
        "num_layers": shape.layers + len(dialect.noop_layers),
        "hidden_size": shape.hidden_size,
        "ffn_hidden_size": shape.ffn_size,
        "num_attention_heads": shape.heads,
        "num_query_groups": shape.kv_heads,
        "num_experts": shape.experts and shape.experts.count,
        "max_position_embeddings": shape.rope.context,
        "add_position_embedding": False,
        "untie_embeddings_and_output_weights": not shape.tied,
        "make_vocab_size_divisible_by": dialect.vocab_multiple,
        "padded_vocab_size": padded_vocab_size(shape.vocab_size, layout.tp * dialect.vocab_multiple),
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "layers_per_stage": list(layout.layer_counts(shape.layers + len(dialect.noop_layers))),
        "noop_layers": list(dialect.noop_layers) or None,
    }


def recorded_layout(arguments: Mapping[str, Any]) -> Layout | None:
    """The layout in arguments that `megatron_arguments` made. Other programs' may describe an earlier layout."""
    if "layers_per_stage" not in arguments:
        return None
    kinds = ("tensor_model", "pipeline_model", "expert_model", "expert_tensor", "virtual_pipeline_model")
    tp, pp, ep, etp, vpp = (arguments.get(f"{kind}_parallel_size") or 1 for kind in kinds)
    return Layout(tp, pp, ep, etp, vpp, tuple(arguments["layers_per_stage"]))


def write_rank_file(
    folder: Path, chunks: Sequence[Mapping[str, PlannedTensor]], arguments: Mapping[str, Any], iteration: int
) -> None:
    content: dict[str, Any] = {"checkpoint_version": 3.0, "iteration": iteration, "args": Namespace(**arguments)}
    for index, tensors in enumerate(chunks):
        # Megatron's linear layers have this entry in their state dict, and a strict load wants it.
        linears = [name.removesuffix("weight") for name in tensors if _is_parallel_linear(name)]
        content["model" if len(chunks) == 1 else f"model{index}"] = {
            **tensors,
            **{f"{prefix}_extra_state": None for prefix in linears},
        }
    folder.mkdir(parents=True, exist_ok=True)
    with create_streaming(folder / RANK_FILE) as file:
        write_torch_file(file, content)


def _is_parallel_linear(name: str) -> bool:
    module, _, kind = name.rpartition(".")
    return kind == "weight" and module.rpartition(".")[2].startswith(("linear_", "output_layer"))
