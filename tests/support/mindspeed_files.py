"""Checkpoints in the shape that MindSpeed's converter and trainer give them, cut here with plain torch.

Nothing of mindrl's weight map is used. The shape is that of MindSpeed-LLM at c77308a.
"""

import json
import shutil
import sys
import types
from argparse import Namespace
from collections import OrderedDict, defaultdict
from itertools import product
from unittest import mock

import torch
from safetensors.torch import load_file, save_file


def hf_tensors(folder):
    return {name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()}


def with_prediction_layer(origin, folder):
    """A copy of a tiny DeepSeek-V3 with an MTP layer, which repeats the embedding and the head as the real one does."""
    shutil.copytree(origin, folder)
    config, tensors = json.loads((folder / "config.json").read_text()), hf_tensors(origin)
    last, new = (f"model.layers.{config['num_hidden_layers'] - back}." for back in (1, 0))
    hidden, random = config["hidden_size"], torch.Generator().manual_seed(0)
    shapes = {name.removeprefix(last): tensor.shape for name, tensor in tensors.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = (hidden, 2 * hidden)
    tensors |= {new + name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    tensors[f"{new}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{new}shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    return folder


def _gate_and_up(hf, prefix, rank, size):
    return torch.cat([hf[f"{prefix}.{name}_proj.weight"].chunk(size)[rank] for name in ("gate", "up")])


def _mlp(hf, prefix, rank, size):
    return _gate_and_up(hf, prefix, rank, size), hf[f"{prefix}.down_proj.weight"].chunk(size, 1)[rank]


def _attention(hf, config, rank, tp):
    state = {"linear_proj": hf["self_attn.o_proj.weight"].chunk(tp, 1)[rank]}
    if "kv_lora_rank" in config:
        state["linear_qkv"] = torch.cat([hf["self_attn.q_a_proj.weight"], hf["self_attn.kv_a_proj_with_mqa.weight"]])
        for name in ("q", "kv"):
            state[f"{name}_layernorm"] = hf[f"self_attn.{name}_a_layernorm.weight"]
            state[f"linear_{name}_up_proj"] = hf[f"self_attn.{name}_b_proj.weight"].chunk(tp)[rank]
    else:
        by_group = [hf[f"self_attn.{x}_proj.weight"].unflatten(0, (config["num_key_value_heads"], -1)) for x in "qkv"]
        state["linear_qkv"] = torch.cat(by_group, 1).flatten(0, 1).chunk(tp)[rank]
        if "self_attn.q_norm.weight" in hf:
            state |= {f"{name}_layernorm": hf[f"self_attn.{name}_norm.weight"] for name in "qk"}
    return {f"self_attention.{name}.weight": tensor for name, tensor in state.items()}


def _experts(hf, tp_rank, ep_rank, how):
    everyone, hidden = torch.arange(hf["mlp.gate.weight"].shape[0]), hf["mlp.gate.weight"].shape[1]
    if how.grouped and how.extend:
        pairs = [
            _mlp(hf, f"mlp.experts.{expert}", 0, 1)
            for expert in everyone.chunk(how.ep * how.tp)[ep_rank * how.tp + tp_rank].tolist()
        ]
    else:
        own = [f"mlp.experts.{expert}" for expert in everyone.chunk(how.ep)[ep_rank].tolist()]
        pairs = [_mlp(hf, prefix, tp_rank, how.tp) for prefix in own]
        if how.extend:  # the converter's fault: it cuts the joined gate and up, and not each
            joined = [_gate_and_up(hf, prefix, 0, 1).chunk(how.tp)[tp_rank] for prefix in own]
            pairs = [(first, pair[1]) for first, pair in zip(joined, pairs, strict=True)]
    if how.grouped:
        first, second = (torch.stack([pair[which].T for pair in pairs]) for which in (0, 1))
        return {"mlp.experts.weight1": first.reshape(hidden, -1), "mlp.experts.weight2": second.reshape(-1, hidden)}
    name = "linear_fc{fc}.weight{slot}" if how.engine else "local_experts.{slot}.linear_fc{fc}.weight"
    return {
        "mlp.experts." + name.format(slot=slot, fc=fc): tensor
        for slot, pair in enumerate(pairs)
        for fc, tensor in enumerate(pair, 1)
    }


def _layer(tensors, config, layer, tp_rank, ep_rank, how):
    prefix = f"model.layers.{layer}."
    hf = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    state, dense = _attention(hf, config, tp_rank, how.tp), "mlp.gate.weight" not in hf
    first = "self_attention.linear_qkv.layer_norm_weight" if how.engine else "input_layernorm.weight"
    second = "mlp.linear_fc1.layer_norm_weight" if how.engine and dense else "pre_mlp_layernorm.weight"
    state |= {first: hf["input_layernorm.weight"], second: hf["post_attention_layernorm.weight"]}
    for mlp in ("mlp", "mlp.shared_experts"):
        if f"{mlp}.up_proj.weight" in hf:
            state[f"{mlp}.linear_fc1.weight"], state[f"{mlp}.linear_fc2.weight"] = _mlp(hf, mlp, tp_rank, how.tp)
    if not dense:
        state |= {"mlp.router.weight": hf["mlp.gate.weight"], **_experts(hf, tp_rank, ep_rank, how)}
    if "mlp.gate.e_score_correction_bias" in hf:
        state["mlp.router.expert_bias"] = hf["mlp.gate.e_score_correction_bias"]
    return state


def _end(hf, config, tp_rank, ep_rank, how):
    """What follows the last layer."""
    state = {"final_layernorm.weight" if how.mtp else "decoder.final_layernorm.weight": hf["model.norm.weight"]}
    embedding = hf["model.embed_tokens.weight"]
    if not config["tie_word_embeddings"] or how.pp > 1:
        state["output_layer.weight"] = hf.get("lm_head.weight", embedding).chunk(how.tp)[tp_rank]
    if "score.weight" in hf:
        state |= {"rm_head.weight": hf["score.weight"].chunk(how.tp, 1)[tp_rank], "rm_head.bias": hf["score.bias"]}
    if how.mtp:
        layer = config["num_hidden_layers"]
        own = f"model.layers.{layer}"
        inner = _layer(hf, config, layer, tp_rank, ep_rank, how)
        state |= {f"mtp.layers.0.transformer_layer.{name}": tensor for name, tensor in inner.items()}
        state |= {f"mtp.layers.0.{name}.weight": hf[f"{own}.{name}.weight"] for name in ("enorm", "hnorm")}
        state["mtp.layers.0.eh_proj.weight"] = hf[f"{own}.eh_proj.weight"].chunk(how.tp)[tp_rank]
        state["mtp.final_layernorms.0.weight"] = hf[f"{own}.shared_head.norm.weight"]
        if how.pp > 1:
            state["embedding.word_embeddings.weight"] = hf[f"{own}.embed_tokens.weight"].chunk(how.tp)[tp_rank]
    return state


def rank_files(origin, stages=None, tp=1, ep=1, bias=None, **switches):
    """By folder, a state dict for each virtual stage.

    `stages[pp][vpp]` lists layers, with None for a no-op layer. Switches: grouped, extend, engine and mtp.
    """
    hf, config = hf_tensors(origin), json.loads((origin / "config.json").read_text())
    last = config["num_hidden_layers"] - 1
    stages = stages or [[range(last + 1)]]
    off = dict.fromkeys(("grouped", "extend", "engine", "mtp"), False)
    how, files = Namespace(tp=tp, ep=ep, pp=len(stages), **off | switches), {}
    if bias is not None:
        hf["score.bias"] = torch.tensor([bias])
    for tp_rank, pp_rank, ep_rank in product(range(tp), range(how.pp), range(ep)):
        chunks = files[f"mp_rank_{tp_rank:02}" + f"_{pp_rank:03}" * (how.pp > 1) + f"_{ep_rank:03}" * (ep > 1)] = []
        for layers in stages[pp_rank]:
            state = _end(hf, config, tp_rank, ep_rank, how) if last in layers else {}
            if 0 in layers:
                state["embedding.word_embeddings.weight"] = hf["model.embed_tokens.weight"].chunk(tp)[tp_rank]
            for local, layer in enumerate(layers):
                own = {} if layer is None else _layer(hf, config, layer, tp_rank, ep_rank, how)
                state |= {f"decoder.layers.{local}.{name}": tensor for name, tensor in own.items()}
            chunks.append({name: tensor.clone() for name, tensor in state.items()})
    return files


def _rebuild_npu_tensor():
    """Only its name is pickled."""


_rebuild_npu_tensor.__module__ = "torch_npu.utils.storage"


class _OnNpu:
    """As torch-npu 2.7.1 pickles a tensor: its copy on the host, then its storage format."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        host, plain_format = self.tensor, 2
        place = (host._typed_storage(), host.storage_offset(), tuple(host.shape), host.stride())
        return _rebuild_npu_tensor, (*place, False, OrderedDict(), plain_format)


def save(folder, files, arguments=None, on_npu=False):
    """With no config.json or tokenizer. The older DeepSeek script stores no `arguments` either."""
    storage = types.SimpleNamespace(_rebuild_npu_tensor=_rebuild_npu_tensor)
    modules = dict.fromkeys(("torch_npu", "torch_npu.utils", "torch_npu.utils.storage"), storage)
    for name, chunks in files.items():
        content = {"checkpoint_version": 3.0, "iteration": 1} | ({"args": Namespace(**arguments)} if arguments else {})
        for index, state in enumerate(chunks):
            stored = OrderedDict(zip(state, map(_OnNpu, state.values()), strict=True)) if on_npu else None
            content["model" if len(chunks) == 1 else f"model{index}"] = stored or defaultdict(dict, state)
        (folder / "iter_0000001" / name).mkdir(parents=True)
        with mock.patch.dict(sys.modules, modules if on_npu else {}):
            torch.save(content, folder / "iter_0000001" / name / "model_optim_rng.pt", pickle_protocol=4)
    (folder / "latest_checkpointed_iteration.txt").write_text("1")
    return folder


def load(folder):
    """What `rank_files` gives, and the arguments of one rank."""
    files = {}
    for path in folder.glob("iter_*/*/model_optim_rng.pt"):
        content = torch.load(path, weights_only=False)
        chunks = (content[key] for key in sorted(content) if key.startswith("model"))
        files[path.parent.name] = [{name: t for name, t in state.items() if t is not None} for state in chunks]
    return files, vars(content["args"])
