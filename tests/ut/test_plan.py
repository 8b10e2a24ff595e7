import json
import subprocess
import sys

import pytest

import mindrl
from mindrl.cli import main
from mindrl.config.loading import find_recipe
from tests.support import tiny_models

LONG = "grpo-math-qwen3-32b-128k-4n8g-megatrontp8cp4"
LARGEST = "grpo-math-deepseek-v3-671b-10k-16n16g-megatrontp4pp8ep32"


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
def test_parameters_are_those_of_transformers(tiny, family):
    model = tiny_models.load(tiny(family))
    biases = sum(buffer.numel() for name, buffer in model.named_buffers() if "e_score" in name)
    assert mindrl.plan("quickstart", model={"path": tiny(family)})["parameters"] == model.num_parameters() + biases


def test_a_plan_imports_no_torch_and_prints_only_json():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mindrl", "plan", LARGEST, "--json", "run.steps=5"],
        capture_output=True,
        text=True,
    )
    assert "torch" not in {line.split()[-1] for line in result.stderr.splitlines()}
    plan = json.loads(result.stdout)
    assert (round(plan["parameters"] / 1e9, 1), plan["devices"], plan["samples_per_step"]) == (671.0, 256, 6144)
    assert plan["actor"]["parallel"] == {"tp": 4, "pp": 8, "cp": 1, "ep": 32, "etp": 1, "vpp": 1, "dp": 8}
    assert plan["actor"]["layers"][1] == list(range(7, 14)) and plan["actor"]["experts_per_rank"] == 8
    assert plan["nodes"][15] == {"node": 15, "pools": [{"roles": ["actor", "reference"], "ranks": [240, 255]}]}


@pytest.mark.parametrize("command", ["plan", "train"])
def test_all_problems_come_at_once(tiny, capsys, command):
    wrong = ["actor.parallel={tp: 3, pp: 5}", "cluster.devices=4", "rollout.max_new_tokens=600", "actor.freeze=nothing"]
    assert main([command, "quickstart", f"model.path={tiny()}", *wrong, "algorithm.updates_per_step=99"]) == 2
    error = capsys.readouterr().err
    for part in (
        "its 4 device(s)",
        "attention heads",
        "MLP's width",
        "5 stages",
        "context of 512",
        "no tensor",
        "only 32",
    ):
        assert error.count(part) == 1, error


def test_the_context_follows_rope_scaling():
    [problem] = mindrl.plan(LONG, **{"model.rope_scaling": None})["problems"]
    assert "context of 40960" in problem


def test_an_unknown_model_still_plans_and_a_familiar_name_is_only_assumed():
    plan = mindrl.plan(LONG, model={"path": "/nowhere/mine"})
    assert (plan["parameters"], plan["memory"], plan["devices"]) == (None, None, 32) and "unknown" in plan["warnings"][
        0
    ]
    plan = mindrl.plan(LONG, model={"path": "/nowhere/qwen3_32b-sft"})
    assert plan["parameters"] and "taken from Qwen/Qwen3-32B" in plan["warnings"][0]


def test_without_a_device_count_the_fewest_stand_in():
    plan = mindrl.plan(LARGEST, cluster={"devices": "auto"})
    assert plan["devices"] == 256 and "the fewest" in plan["warnings"][0]


@pytest.mark.parametrize(("device", "fits"), [("h200", True), ("Ascend-A3", True), ("24", False), ("24GB", False)])
def test_memory_is_held_against_the_named_device(capsys, device, fits):
    assert main(["plan", LARGEST, "--device", device]) == 0
    assert ("needs about" not in capsys.readouterr().out) == fits


def test_vllm_on_cpu_takes_what_its_sequences_need_and_no_share_of_the_machine(tiny):
    settings = {"model.path": tiny(), "rollout.engine": "vllm", "data.max_prompt_tokens": 100}
    plan = mindrl.plan("quickstart", **settings, **{"rollout.max_sequences": 5})
    assert plan["sampler"]["memory"]["sequences"] == 5 and not plan["warnings"]


def test_an_unknown_device(capsys):
    assert main(["plan", LARGEST, "--device", "h10"]) == 2 and "did you mean h100?" in capsys.readouterr().err


def test_offloading_takes_state_out_of_the_other_phases():
    def phases(**offload):
        return mindrl.plan(LONG, actor={"offload": offload})["memory"][0]["phases"]

    kept, moved = phases(gradients=False, optimizer=False), phases(gradients=True, optimizer=True)
    # 32.76e9 parameters over tp=8: 4 bytes of gradient each, and 12 of optimizer state over cp=4.
    assert kept["sample"]["gradients"] == pytest.approx(16.38e9, rel=0.01) and moved["sample"]["gradients"] == 0
    assert kept["sample"]["optimizer"] == pytest.approx(12.29e9, rel=0.01) and moved["sample"]["optimizer"] == 0
    assert kept["update actor"] == moved["update actor"]


def test_the_probe_runs_an_offloaded_actor_beside_the_awake_engine():
    phases = mindrl.plan(LARGEST)["memory"][0]["phases"]
    # The engine's 0.7 of 64 GB. The reference has the actor's weights, layout and token budget.
    assert phases["sample"]["total"] == pytest.approx(44.8e9)
    assert phases["probe"]["total"] == phases["sample"]["total"] + phases["score reference"]["total"]
    [warning] = mindrl.plan(LARGEST, rollout={"memory_fraction": 0.9})["warnings"]
    assert warning.startswith("'probe' needs about 66 GB") and "lower rollout.memory_fraction" in warning


@pytest.mark.parametrize(
    ("placement", "probes", "beside_the_reward_model"),
    [
        ({}, True, 48e9),
        ({"reward_model.devices": 32, "cluster.devices": 64}, True, 0),
        ({"rollout.devices": 8, "cluster.devices": 40}, False, 0),
        ({"rollout.engine": "sglang", "rollout.urls": "http://127.0.0.1:1"}, False, 0),
    ],
)
def test_a_reward_model_scores_beside_an_engine_on_its_devices(tiny, placement, probes, beside_the_reward_model):
    settings = {"reward_model.path": tiny("llama", scalar_head=True), "reward_model.parallel": {"tp": 1}}
    settings |= {"rollout.max_new_tokens": 8, "data.max_prompt_tokens": 8, "actor.offload.parameters": True}
    pools = mindrl.plan(LONG, **settings, **placement)["memory"]
    phases = {name: held for pool in pools for name, held in pool["phases"].items()}
    assert ("probe" in phases) == probes
    assert phases["score reward_model"]["total"] == pytest.approx(beside_the_reward_model, abs=0.1e9)


@pytest.mark.parametrize(
    ("name", "device", "hardware", "per_node"),
    [
        ("grpo_qwen25_7b_A3", "auto", "Ascend A3", 16),
        ("dapo_qwen25_32b_A3_32k", "npu", "Ascend A3", 16),
        ("dapo_qwen3_30b_a3b_A2", "auto", "Ascend A2", 8),
        ("dapo_qwen3_30b_A3B", "npu", "Ascend A2", 8),
        ("grpo_qwen25_7b_A3", "cuda", "H100", 8),
    ],
)
def test_a_recipes_name_says_which_atlas_it_is_for(tmp_path, name, device, hardware, per_node):
    (path := tmp_path / f"{name}.yaml").write_text(find_recipe(LONG).read_text())
    cluster = {"device": device, "devices_per_node": "auto"}
    plan = mindrl.plan(path, cluster=cluster)
    assert (plan["hardware"]["name"], len(plan["nodes"])) == (hardware, 32 // per_node)
    assert mindrl.plan(path, cluster={**cluster, "hardware": "h200"})["hardware"]["name"] == "H200"


@pytest.mark.parametrize(
    ("sequences", "given", "needed"), [(96, 179, 180), (96, 180, None), (128, None, 239), (104, None, None)]
)
def test_hccls_buffer_must_hold_the_tokens_sent_to_experts(monkeypatch, sequences, given, needed):
    """By CANN's own check, a rank's token takes 2 * (256 * 14,848 + 8 * 14,336) bytes, or 7.469 MiB."""
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    environment = {"HCCL_BUFFSIZE": given} if given else {}
    warnings = mindrl.plan(LARGEST, **{"rollout.max_sequences": sequences, "cluster.env": environment})["warnings"]
    assert [f"HCCL_BUFFSIZE of {needed}," in warning for warning in warnings] == [True] * bool(needed)


def test_each_suggestion_fits_when_it_is_planned_and_they_are_ranked():
    broken = {"actor.parallel.tp": 3, "actor.recompute.granularity": "none"}
    suggestions = mindrl.plan(LONG, suggest=True, **broken)["suggestions"]
    assert len(suggestions) > 1 and suggestions == sorted(suggestions, key=lambda one: one["relative_time"])
    for one in suggestions:
        parallel = {kind: one[kind] for kind in ("tp", "pp", "cp", "ep")}
        plan = mindrl.plan(LONG, actor={"parallel": parallel, "recompute": {"granularity": one["recompute"]}})
        assert not plan["problems"] and not any("needs about" in warning for warning in plan["warnings"])
    assert mindrl.plan(LONG, suggest=True, cluster={"hardware": 8})["suggestions"] == []


def test_an_unsupported_key_stops_train_but_not_plan(tmp_path, capsys):
    model = "use_mcore_models: true, num_layers: 2, hidden_size: 8, num_attention_heads: 2, ffn_hidden_size: 8"
    model += ", position_embedding_type: rope, normalization: RMSNorm, swiglu: true, disable_bias_linear: true"
    model += ", max_position_embeddings: 512, vocab_size: 64"
    training = "stage: ray_grpo, train_iters: 1, global_batch_size: 2, seq_length: 16, data_path: 'builtin:sums'"
    (recipe := tmp_path / "theirs.yaml").write_text(
        f"model: {{m: {{{model}}}}}\nmegatron_training: {{model: m, {training}, newest_idea: true}}\n"
        "actor_config: {load: somewhere, lr: 1.0e-6}\n"
        "rl_config: {n_samples_per_prompt: 2, max_prompt_length: 8, actor_resource: {num_npus: 1}}\n"
        "generate_config: {infer_tensor_parallel_size: 1, max_model_len: 16, sampling_config: {max_tokens: 8}}"
    )
    arguments = [str(recipe), f"run.dir={tmp_path}/run"]
    assert main(["plan", *arguments, "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)["unsupported"]) == ["megatron_training.newest_idea"]
    assert main(["train", *arguments]) == 2 and not (tmp_path / "run").exists()
    assert "training.newest_idea" in capsys.readouterr().err
