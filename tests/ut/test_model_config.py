import json
import shutil

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from checkpoint_convert import CheckpointError, Layout
from checkpoint_convert.model_config import parse_model_config
from mindrl import InputError
from mindrl.models.rope import inverse_frequencies
from tests.support import plain_rl, runs, tiny_models
from tests.support.tiny_models import LLAMA3_ROPE, YARN

LLAMA = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 8, "num_attention_heads": 2}
LLAMA |= {"num_hidden_layers": 1, "vocab_size": 8, "max_position_embeddings": 8192}
SCALINGS = [
    {"rope_type": "linear", "factor": 3.0},
    {**LLAMA3_ROPE, "original_max_position_embeddings": 64},
    YARN,
    {**YARN, "beta_fast": 8, "beta_slow": 2, "truncate": False, "attention_factor": 1.3},
]


@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
def test_rope_in_both_config_forms_equals_transformers(scaling):
    old = parse_model_config({**LLAMA, "rope_theta": 500000, "rope_scaling": scaling}).shape.rope
    new_fields = {**LLAMA, "rope_parameters": {**scaling, "rope_theta": 500000}}
    assert parse_model_config(new_fields).shape.rope == old and old.base == 500000
    expected, _ = ROPE_INIT_FUNCTIONS[old.kind](transformers.LlamaConfig(**new_fields))
    torch.testing.assert_close(inverse_frequencies(old, 64), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("scaling", SCALINGS, ids=lambda scaling: scaling["rope_type"])
@pytest.mark.slow_after(8)
def test_rope_scaling_reaches_the_sampler_and_the_export(tmp_path, tiny, family, scaling):
    settings = {"model.rope_scaling": scaling, "actor.optimizer.lr": 0.0, "run.save_rollouts": True}
    run = runs.train(tmp_path, runs.sampling_settings(tiny(family), 1), settings)
    exported, row = tiny_models.load(run / "hf"), runs.read_jsonl(run / "rollouts/step_0000001.jsonl")[0]
    assert scaling.items() <= exported.config.rope_parameters.items()
    assert (
        exported.config.rope_parameters["rope_theta"] == tiny_models.build(family).config.rope_parameters["rope_theta"]
    )
    assert row["logprobs"] == pytest.approx(plain_rl.scores(exported, row)[0].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "scaling", "context"),
    [("llama", None, 512), ("llama", YARN | {"factor": 5.0}, 640), ("mistral", None, 512), ("gemma3", None, 512)],
)
def test_lengths_beyond_the_context_are_refused(tmp_path, tiny, family, scaling, context):
    settings = {"model.rope_scaling": scaling, "rollout.max_new_tokens": context - 5}
    with pytest.raises(InputError, match=f"exceeds the model's context of {context}"):
        runs.train(tmp_path, runs.sampling_settings(tiny(family)), settings)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_defaults_are_those_of_transformers(family):
    full = transformers.AutoConfig.for_model(family).to_dict()
    sizes = [
        key for key in full if key.endswith(("_size", "_dim", "hidden_layers", "attention_heads")) and key != "head_dim"
    ]
    sizes += ["model_type", "kv_lora_rank", "n_routed_experts", "num_local_experts"]
    assert parse_model_config({key: full[key] for key in sizes if key in full}).shape == parse_model_config(full).shape


def test_deepseek_v3_has_671_billion_parameters():
    model = parse_model_config(transformers.DeepseekV3Config().to_dict())
    assert round(sum(torch.Size(shape).numel() for shape in model.tensor_shapes.values()) / 1e9, 1) == 671.0
    assert Layout(tp=4, pp=8, ep=32, layers=(7, 7, 8, 8, 8, 8, 8, 7)).problems(model.shape) == []
    assert Layout(pp=8).layer_counts(61) == (7, 7, 8, 8, 8, 8, 8, 7)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' is not supported"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "num_labels is 2"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope type 'dynamic'"),
        ({"rope_scaling": {"type": "yarn"}}, "needs the field 'factor'"),
        ({"rope_scaling": {**YARN, "low_freq_factor": 2}}, "low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "deepseek_v3", "scoring_func": "softmax"}, "scoring_func"),
        ({"hidden_size": None}, "hidden_size must be"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(fields, message):
    with pytest.raises(CheckpointError, match=message):
        parse_model_config(LLAMA | fields)


def test_a_sentencepiece_tokenizer(tmp_path, tiny):
    import sentencepiece

    folder = shutil.copytree(tiny(), tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    text = [f"What is {first} + {first % 7}?" for first in range(100)]
    with open(folder / "tokenizer.model", "wb") as file:
        options = {"vocab_size": 30, "model_type": "bpe", "minloglevel": 2, "normalization_rule_name": "identity"}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(text), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    )
    run = runs.train(tmp_path / "run", runs.sampling_settings(folder, 1), {"run.save_rollouts": True})
    row, pieces = (
        runs.read_jsonl(run / "rollouts/step_0000001.jsonl")[0],
        sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")),
    )
    assert row["prompt_ids"] == pieces.encode(row["prompt"], add_bos=True)
    assert (run / "hf/tokenizer.model").exists()
