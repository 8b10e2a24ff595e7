"""MindSpeed's critics and reward models, whose scalar head has a bias, against transformers with that bias added."""

import json

import pytest
import torch

from checkpoint_convert.cli import main as convert
from tests.support import mindspeed_files, plain_rl, runs, tiny_models

BIAS = 0.75
ADAM = {"lr": 1e-3, "eps": 1e-4}
LAYOUTS = {
    "megatron": {},
    "fsdp2": {"actor.backend": "fsdp2"},
    "megatron, tp=2 pp=2 dp=2": {"cluster.devices": 8, "actor.parallel": {"tp": 2, "pp": 2}},
    "fsdp2, 2 ranks": {"cluster.devices": 2, "actor.backend": "fsdp2"},
}


@pytest.fixture
def origin(tiny):
    return tiny("qwen3", seed=2, scalar_head=True)


@pytest.fixture
def role(tmp_path, origin):
    """As a MindSpeed recipe gives it: bare rank files, and a description that says nothing of the head."""
    files = mindspeed_files.rank_files(origin, [[[0, 1]], [[2, 3]]], tp=2, bias=BIAS)
    config = json.loads((origin / "config.json").read_text())
    described = {key: value for key, value in config.items() if key not in ("architectures", "id2label", "label2id")}
    return {"path": mindspeed_files.save(tmp_path / "theirs", files), "config": described}


def with_bias(origin):
    model = tiny_models.load(origin, scalar_head=True)
    model.score.bias = torch.nn.Parameter(torch.tensor([BIAS]))
    return model


@pytest.mark.parametrize("layout", ["megatron", "fsdp2"])
def test_a_reward_model_scores_with_its_bias(tmp_path, tiny, origin, role, layout):
    settings = {"reward_model": role, "reward.verifiers": [], "run.save_rollouts": True}
    run = runs.train(tmp_path / "run", runs.sampling_settings(tiny(), 1), settings, LAYOUTS[layout])
    model, rows = with_bias(origin), runs.read_jsonl(run / "rollouts/step_0000001.jsonl")
    expected = [model(torch.tensor([row["prompt_ids"] + row["response_ids"]])).logits.item() for row in rows]
    assert len(rows) == 12 and [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_critic_trains_resumes_and_exports_its_bias(forked, tmp_path, tiny, rollouts, origin, role, layout):
    settings = {
        "stage": "ray_ppo",
        "algorithm": {"gamma": 0.9, "lam": 0.8},
        "critic": {**role, "value_clip": 0.2, "optimizer": ADAM},
        **runs.keep_gradient("critic"),
        **LAYOUTS[layout],
    }
    run = runs.train(tmp_path / "run", runs.replay_settings(tiny(), rollouts), settings)
    actor, critic = plain_rl.Learner(tiny_models.load(tiny()), **ADAM), plain_rl.Learner(with_bias(origin), **ADAM)
    _, value_loss = plain_rl.ppo_step(actor, critic, actor.model, runs.random_rollouts(), 0.0, 0.9, 0.8, 0.2, 1, 1)
    assert runs.metrics(run)[0]["critic/vf_loss"] == pytest.approx(value_loss, rel=1e-4)
    runs.assert_close_per_tensor(runs.last_gradient(run, "critic"), critic.gradient())
    assert convert([str(runs.last_checkpoint(run) / "critic"), str(tmp_path / "hf")]) == 0
    exported = mindspeed_files.hf_tensors(tmp_path / "hf")["score.bias"].item()
    assert exported == pytest.approx(critic.model.score.bias.item(), abs=1e-6) and abs(exported - BIAS) > 5e-4

    resumed, whole = (
        runs.train(folder, runs.replay_settings(tiny(), rollouts, 2), settings) for folder in (run, tmp_path / "whole")
    )
    runs.assert_same_results(resumed, whole)
    runs.assert_bit_equal(*(runs.tensors(runs.last_checkpoint(one) / "critic") for one in (resumed, whole)))
