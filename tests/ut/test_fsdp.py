import json

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

from mindrl import InputError
from mindrl.cli import main
from tests.support import other_models, runs

FSDP = {"actor.backend": "fsdp2"}
LEARNING = {
    **runs.keep_gradient(),
    "algorithm": {"entropy_coef": 0.01, "kl_coef": 0.1},
    "actor.optimizer.lr": 1e-3,
    "actor.optimizer.eps": 1e-3,
    "actor.optimizer.weight_decay": 0.1,
    "actor.max_tokens_per_micro_batch": 30,
}


@pytest.fixture(scope="module")
def on_megatron(tiny, rollouts, tmp_path_factory):
    done = {}

    def run(family):
        if family not in done:
            done[family] = runs.train(
                tmp_path_factory.mktemp(family), runs.replay_settings(tiny(family), rollouts, 2), LEARNING
            )
        return done[family]

    return run


@pytest.mark.parametrize(
    ("family", "devices", "actor"),
    [
        ("llama", 1, {}),
        ("llama", 3, {"recompute": {"granularity": "full"}}),
        ("qwen3", 4, {"parallel": {"cp": 2}, "offload": {"parameters": True}}),
        ("mixtral", 2, {"offload": {"optimizer": True}}),
        ("qwen3_moe", 4, {"parallel": {"ep": 2}}),
        ("deepseek_v3", 4, {"parallel": {"cp": 2, "ep": 4}, "recompute": {"granularity": "full"}}),
    ],
)
@pytest.mark.slow_after(2)
def test_two_updates_match_the_megatron_backend(tiny, rollouts, tmp_path, forked, on_megatron, family, devices, actor):
    layout = {"cluster.devices": devices, **{f"actor.{key}": value for key, value in actor.items()}}
    run = runs.train(tmp_path, runs.replay_settings(tiny(family), rollouts, 2), LEARNING, FSDP, layout)
    expected = on_megatron(family)
    assert "pads its samples" not in (run / "train.log").read_text()
    runs.assert_close_per_tensor(runs.last_gradient(run), runs.last_gradient(expected))
    runs.assert_close_per_tensor(runs.tensors(run / "hf"), runs.tensors(expected / "hf"))
    for key in ("actor/grad_norm", "actor/kl"):
        assert runs.metrics(run)[1][key] == pytest.approx(runs.metrics(expected)[1][key], rel=1e-3)


@pytest.mark.slow
def test_ppo_with_every_role_matches_the_megatron_backend(tiny, tmp_path, forked):
    settings = {
        **runs.sampling_settings(tiny("qwen3_moe")),
        **LEARNING,
        **runs.keep_gradient("critic"),
        "stage": "ray_ppo",
    }
    settings |= {"reward_model.path": tiny("llama", scalar_head=True), "actor.freeze": ["embed_tokens"]}
    pools = {"cluster.devices": 4, "rollout.devices": 2, "rollout.parallel.ep": 2}
    found, expected = runs.train(tmp_path / "fsdp", settings, FSDP, pools), runs.train(tmp_path / "megatron", settings)
    for role in ("", "critic"):
        runs.assert_close_per_tensor(runs.last_gradient(found, role), runs.last_gradient(expected, role), 1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow_after(1)
def test_it_resumes_bit_for_bit(tiny, tmp_path, forked, dtype):
    settings = runs.sampling_settings(tiny("qwen3_moe"), 3), FSDP, {"cluster.devices": 2, "model.dtype": dtype}
    runs.train(tmp_path / "run", *settings, {"run.steps": 1})
    runs.assert_same_results(runs.train(tmp_path / "run", *settings), runs.train(tmp_path / "unbroken", *settings))


def test_each_step_on_other_ranks_or_the_other_backend(tiny, rollouts, tmp_path, forked):
    model = tiny("qwen3_moe")
    layouts = [("fsdp2", 3, 1), ("fsdp2", 2, 2), ("megatron", 1, 1), ("fsdp2", 1, 1)]
    for step, (backend, devices, ep) in enumerate(layouts, 1):
        layout = {"actor.backend": backend, "cluster.devices": devices, "actor.parallel.ep": ep}
        run = runs.train(tmp_path / "run", runs.replay_settings(model, rollouts, step), LEARNING, layout)
    still = runs.train(tmp_path / "still", runs.replay_settings(model, rollouts, 4), LEARNING)
    for state in (None, "exp_avg", "exp_avg_sq"):
        runs.assert_close_per_tensor(*(runs.tensors(runs.last_checkpoint(one), state) for one in (run, still)), 3e-4)
    assert main(["convert", str(runs.last_checkpoint(run)), str(tmp_path / "mcore"), "--to", "mcore", "--ep", "2"]) == 0


@pytest.mark.parametrize(
    ("kind", "changes", "devices", "obstacle"),
    [
        ("gpt2", {}, 2, None),
        ("olmoe", {}, 2, None),
        ("gemma2", {"attn_logit_softcapping": None}, 1, None),
        ("phimoe", {}, 1, "window of 5"),
        ("gemma2", {}, 2, "softcap"),
        ("bloom", {}, 1, "no attention function"),
        ("lfm2", {}, 1, "other means than attention"),
    ],
)
@pytest.mark.slow_after(2)
def test_a_model_with_no_family_trains_as_in_transformers(tmp_path, forked, kind, changes, devices, obstacle):
    folder = other_models.save(tmp_path / "model", kind, **changes)
    layout = {"cluster.devices": devices, "actor.parallel.ep": devices if kind == "olmoe" else 1}
    # With so large an epsilon, Adam's first step is the gradient times lr / eps.
    plain = {"actor.optimizer": {"lr": 1e4, "eps": 1e4, "clip_grad": 0.0}, "algorithm.normalize_by_std": False}
    run = runs.train(
        tmp_path / "run", runs.sampling_settings(folder, 1), FSDP, layout, plain, {"run.save_rollouts": True}
    )
    log = (run / "train.log").read_text()
    assert obstacle in log if obstacle else "pads its samples" not in log
    assert runs.metrics(run)[0]["token_mult_prob_error"] < 1.0001

    model, rows = other_models.load(folder), runs.read_jsonl(next(run.glob("rollouts/*")))
    for row in rows:
        logprobs = other_models.logprobs(model, row)
        assert logprobs.tolist() == pytest.approx(row["logprobs"], abs=1e-4)
        advantage = row["reward"] - sum(other["reward"] for other in rows if other["group"] == row["group"]) / 4
        (advantage * logprobs.sum() / sum(len(other["response_ids"]) for other in rows)).backward()
    trained = dict(other_models.load(run / "hf").named_parameters())
    largest = max(tensor.grad.abs().max() for tensor in model.parameters())
    for name, tensor in model.named_parameters():
        torch.testing.assert_close(trained[name] - tensor, tensor.grad, atol=2e-4 * largest, rtol=1e-3, msg=name)


def test_the_real_gpt2_has_transformers_logprobs_and_takes_a_critic(tmp_path):
    name, model = "distilbert/distilgpt2", other_models.load("distilbert/distilgpt2")
    rows = runs.random_rollouts(group_sizes=(2,), vocab=5000)
    for row in rows:
        row["logprobs"] = other_models.logprobs(model, row).tolist()
    settings = runs.replay_settings(name, runs.write_jsonl(tmp_path / "rows.jsonl", rows))
    adapters = {"stage": "ray_ppo", "actor.lora.rank": 2, "critic.lora.rank": 2}
    (found,) = runs.metrics(runs.train(tmp_path / "run", settings, FSDP, adapters))
    assert found["token_mult_prob_error"] < 1.0001 and found["actor/grad_norm"] > 0 and found["critic/grad_norm"] > 0


def test_a_models_own_code_runs_only_when_trusted(tmp_path, rollouts):
    folder = other_models.save(tmp_path / "model", "gpt2")
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class OwnConfig(GPT2Config):\n    model_type = 'own'\n"
        "class OwnForCausalLM(GPT2LMHeadModel):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    fields = {**json.loads((folder / "config.json").read_text()), "model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match=r"set model\.trust_remote_code"):
        runs.train(tmp_path / "run", runs.replay_settings(folder, rollouts), FSDP)
    run = runs.train(tmp_path / "run", runs.replay_settings(folder, rollouts), FSDP, {"model.trust_remote_code": True})
    assert runs.metrics(run)[0]["actor/grad_norm"] > 0 and (run / "hf/own.py").exists()


def test_every_sharded_module_sums_or_the_run_stops(tiny, rollouts, tmp_path, monkeypatch):
    settings, told = (runs.replay_settings(tiny(), rollouts), FSDP), []
    force = FSDPModule.set_force_sum_reduction_for_comms
    monkeypatch.setattr(FSDPModule, "set_force_sum_reduction_for_comms", lambda m, on: (told.append(on), force(m, on)))
    runs.train(tmp_path / "run", *settings)
    assert told == [True] * 5  # four layers and the root
    monkeypatch.delattr(FSDPModule, "set_force_sum_reduction_for_comms")
    with pytest.raises(InputError, match="cannot make FSDP2 sum"):
        runs.train(tmp_path / "stopped", *settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"'gemma2' is not supported.*actor\.backend=fsdp2"),
        ({**FSDP, "actor.parallel.tp": 2, "cluster.devices": 2}, "fsdp2 takes cp and ep only"),
        ({**FSDP, "actor.freeze": ["router"]}, "'router' matches no tensor"),
        ({**FSDP, "model.dtype": "float16"}, "no loss scaling"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(tmp_path, rollouts, settings, message):
    with pytest.raises(InputError, match=message):
        runs.train(
            tmp_path / "run", runs.replay_settings(other_models.save(tmp_path / "m", "gemma2"), rollouts), settings
        )


def test_a_plan_counts_a_model_with_no_family(tmp_path, capsys):
    folder = other_models.save(tmp_path / "model", "gpt2")
    assert main(["plan", *runs.as_arguments(tmp_path, runs.sampling_settings(folder), FSDP), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["parameters"] == other_models.load(folder).num_parameters()


@pytest.mark.slow
def test_a_real_model_packs_in_bfloat16(rollouts, tmp_path):
    settings = {"actor.backend": "fsdp2", "model.dtype": "bfloat16", "actor.lora.rank": 2}
    run = runs.train(tmp_path, runs.replay_settings(runs.SMOLLM, rollouts), settings)
    assert "pads its samples" not in (run / "train.log").read_text()
