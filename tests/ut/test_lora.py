import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from mindrl import InputError
from tests.support import other_models, runs, tiny_models

# Every linear layer of a multimodal model's text model, and none of its vision tower.
TEXT_MODEL = r".*language_model.*_proj(_\w+)?"
BACKENDS = ("megatron", "fsdp2")
# With so large an epsilon, Adam's first step is the gradient times lr / eps.
PLAIN = {"actor.optimizer": {"lr": 1e4, "eps": 1e4, "clip_grad": 0.0}, "algorithm.normalize_by_std": False}
FAST = {"actor.optimizer.lr": 1e-2, "actor.optimizer.eps": 1e-3}


def peft_adapter(base, folder, targets):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(folder)
    return model


def adapter_tensors(run):
    return load_file(run / "adapter/adapter_model.safetensors")


@pytest.mark.parametrize(
    ("family", "targets", "devices", "actor"),
    [
        ("llama", "all-linear", 1, {}),
        ("llama", "all-linear", 4, {"parallel": {"tp": 2, "pp": 2}, "recompute": {"granularity": "full"}}),
        ("qwen2", ["k_proj", "o_proj"], 4, {"parallel": {"tp": 2, "sequence_parallel": False}}),
        ("deepseek_v3", ["q_a_proj", "kv_b_proj", "o_proj"], 4, {"parallel": {"tp": 2, "cp": 2, "ep": 2}}),
        ("llama", "all-linear", 4, {"backend": "fsdp2", "parallel": {"cp": 2}, "recompute": {"granularity": "full"}}),
        ("gpt2", ["c_attn", "c_proj"], 1, {"backend": "fsdp2"}),
        ("qwen3_5", TEXT_MODEL, 2, {"parallel": {"tp": 2}}),
        ("qwen2_moe", ["shared_expert_gate", "q_proj"], 2, {"parallel": {"tp": 2, "ep": 2}}),
        ("gemma3", TEXT_MODEL, 2, {"parallel": {"tp": 2, "sequence_parallel": False}}),
        ("qwen3_5_text", "all-linear", 4, {"parallel": {"tp": 4, "sequence_parallel": False}}),
        ("qwen3_5_moe_text", ["in_proj_a", "out_proj", "q_proj"], 4, {"parallel": {"cp": 2, "pp": 2, "ep": 2}}),
        ("qwen3_next", ["in_proj_qkvz", "in_proj_ba", "shared_expert_gate"], 2, {"parallel": {"tp": 2}}),
        ("gpt_oss", ["q_proj", "o_proj"], 2, {"parallel": {"tp": 2}}),
        ("glm4_moe", ["v_proj", "o_proj"], 1, {}),
        ("glm4_moe_lite", ["q_b_proj", "kv_b_proj"], 1, {}),
    ],
)
@pytest.mark.slow_after(3)
def test_an_imported_adapter_gets_pefts_gradient_and_exports(tiny, tmp_path, forked, family, targets, devices, actor):
    folder = other_models.save(tmp_path / "base", family) if family == "gpt2" else tiny(family)
    load = other_models.load if family == "gpt2" else tiny_models.load
    model = peft_adapter(load(folder), tmp_path / "start", targets)
    rows = runs.random_rollouts(group_sizes=(2, 2, 2))
    tokens = sum(len(row["response_ids"]) for row in rows)
    for row, reward in zip(rows, (1, 0) * 3, strict=True):
        logprobs = other_models.logprobs(model, row)
        with model.disable_adapter(), torch.no_grad():
            base = other_models.logprobs(model, row)
        row.update(reward=reward, loss_mask=None)
        (((reward - 0.5) * logprobs - 0.1 * (logprobs - base).square() / 2).sum() / tokens).backward()
    settings = {"actor.lora.path": tmp_path / "start", "algorithm.kl_coef": 0.1, "algorithm.kl_estimator": "k2"}
    settings |= {"cluster.devices": devices, **{f"actor.{key}": value for key, value in actor.items()}}
    run = runs.train(
        tmp_path / "run", runs.replay_settings(folder, runs.write_jsonl(tmp_path / "r.jsonl", rows)), PLAIN, settings
    )
    assert "reference:" not in (run / "train.log").read_text()

    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    steps = {name: tensor - trained[name].detach() for name, tensor in adapter_tensors(run).items()}
    assert steps.keys() == trained.keys()
    runs.assert_close_per_tensor(steps, {name: tensor.grad for name, tensor in trained.items()}, 1e-3)
    exported, merged = (
        peft.PeftModel.from_pretrained(load(folder), run / "adapter"),
        load(run / "hf"),
    )
    torch.testing.assert_close(*(other_models.logprobs(one, rows[0]) for one in (exported, merged)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.slow_after(1)
def test_adapters_reach_a_sampler_and_peft_gives_its_logprobs(tiny, tmp_path, forked, backend, merge):
    model, lora = tiny("deepseek_v3"), {"actor.backend": backend, "actor.lora": {"rank": 2, "targets": ["self_attn"]}}
    pool = {"cluster.devices": 3, "rollout.devices": 1, "rollout.sync.merge_lora": merge, "run.save_rollouts": True}
    settings = runs.sampling_settings(model, 1), FAST, lora, pool
    run = runs.train(tmp_path, *settings)
    after_a_step = peft.PeftModel.from_pretrained(tiny_models.load(model), run / "adapter")
    runs.train(run, *settings, {"run.steps": 3, "rollout.agreement.probe_interval": 1})
    row = runs.read_jsonl(run / "rollouts/step_0000002.jsonl")[0]
    assert other_models.logprobs(after_a_step, row).tolist() == pytest.approx(row["logprobs"], abs=1e-4)
    assert other_models.logprobs(tiny_models.load(model), row).tolist() != pytest.approx(row["logprobs"], abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "qwen3_next", "gemma3", "glm4_moe", "qwen2_moe"])
@pytest.mark.slow_after(2)
def test_a_family_samples_with_adapters_on_every_layer_what_its_export_scores(tiny, tmp_path, family):
    targets = ["*"] if family == "gemma3" else ["*", "experts"]
    lora = {"actor.lora": {"rank": 2, "targets": targets}, "run.save_rollouts": True}
    settings = runs.sampling_settings(tiny(family), 1), FAST, lora
    after_a_step = tiny_models.load(runs.train(tmp_path / "one", *settings) / "hf")
    run = runs.train(tmp_path / "two", *settings, {"run.steps": 2})
    row = runs.read_jsonl(run / "rollouts/step_0000002.jsonl")[0]
    assert other_models.logprobs(after_a_step, row).tolist() == pytest.approx(row["logprobs"], abs=1e-4)
    assert other_models.logprobs(tiny_models.load(tiny(family)), row).tolist() != pytest.approx(
        row["logprobs"], abs=1e-3
    )
    assert runs.metrics(run)[1]["token_mult_prob_error"] < 1.001


def test_adapters_in_experts_agree_across_backends_and_layouts(tiny, rollouts, tmp_path, forked):
    model = tiny("qwen3_moe")
    settings = (
        runs.replay_settings(model, rollouts, 2),
        FAST,
        {"actor.lora": {"rank": 2, "targets": ["experts", "linear_qkv"]}},
    )
    first, *others = (
        runs.train(tmp_path / str(index), *settings, layout)
        for index, layout in enumerate(
            [
                {},
                {"cluster.devices": 4, "actor.parallel": {"tp": 2, "ep": 2, "etp": 2}},
                {"cluster.devices": 4, "actor.backend": "fsdp2", "actor.parallel.ep": 2},
            ]
        )
    )
    for run in others:
        runs.assert_close_per_tensor(adapter_tensors(run), adapter_tensors(first), 1e-3)
    name = "model.layers.1.mlp.experts.3.up_proj"
    down, up = (adapter_tensors(first)[f"base_model.model.{name}.lora_{factor}.weight"] for factor in "AB")
    change = runs.tensors(first / "hf")[f"{name}.weight"] - runs.tensors(model)[f"{name}.weight"]
    runs.assert_close_per_tensor({name: change}, {name: 8 * up @ down}, 1e-3)
    loaded = peft.PeftModel.from_pretrained(tiny_models.load(model), first / "adapter"), tiny_models.load(first / "hf")
    row = runs.random_rollouts()[0]
    torch.testing.assert_close(*(other_models.logprobs(one, row) for one in loaded), atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow_after(1)
def test_ppo_with_adapters_resumes_bit_for_bit(tiny, tmp_path, backend):
    lora = {"stage": "ray_ppo", "actor.backend": backend, "actor.lora.rank": 2, "critic.lora.rank": 2}
    settings = runs.sampling_settings(tiny(), 3), FAST, lora, {"algorithm.kl_coef": 0.1, "critic.optimizer.lr": 1e-2}
    runs.train(tmp_path / "run", *settings, {"run.steps": 1})
    run = runs.train(tmp_path / "run", *settings)
    runs.assert_same_results(run, runs.train(tmp_path / "unbroken", *settings))
    assert (
        runs.metrics(run)[0]["actor/kl"] == 0 < runs.metrics(run)[2]["actor/kl"]
        and runs.metrics(run)[2]["critic/value"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor.lora.targets": ["qproj"]}, "'qproj' matches no linear layer; the model has down_proj"),
        ({"actor.lora.targets": ["experts"], "rollout.sync.merge_lora": False}, "reach a sampler only merged"),
        ({"actor.lora.path": "dora"}, "use_dora is not implemented"),
        ({"actor.lora.path": "other"}, "does not fit the model's linear layers"),
    ],
)
def test_what_adapters_cannot_do_is_refused(tiny, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    for name in ("dora", "other"):
        peft_adapter(tiny_models.load(tiny()), name, ["q_proj"])
    config = tmp_path / "dora/adapter_config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "use_dora": True}))
    with pytest.raises(InputError, match=message):
        runs.train("run", runs.sampling_settings(tiny("qwen3_moe")), {"actor.lora.rank": 2}, settings)
