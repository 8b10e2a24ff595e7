"""The loop, checkpoints, the planner and rehearsals serve a stage by what it declares."""

import pytest
import torch

import mindrl
from mindrl.config.stages import STAGES
from tests.support import own_stage, runs, tiny_models


@pytest.fixture
def settings(tiny, monkeypatch):
    # Under PPO's name, so that anything which goes by the name would look for a critic, rollouts or a reward.
    monkeypatch.setitem(STAGES, "ray_ppo", own_stage.STAGE)
    return {"stage": "ray_ppo", "model.path": tiny(), "run.steps": 3, "actor.optimizer.lr": 1e-2}


def test_a_stage_with_its_own_batches_trains_evaluates_and_resumes(tmp_path, tiny, settings, capsys):
    settings |= {"data.eval": "builtin:sums-eval", "eval": {"max_prompts": 2, "max_new_tokens": 4}}
    run = runs.train(tmp_path / "unbroken", settings)
    model, losses = tiny_models.load(tiny()), []
    for ids in (torch.tensor(own_stage.sequence(number)).long() for number in range(3)):
        losses.append(torch.nn.functional.cross_entropy(model(ids[None]).logits[0, 1:-1], ids[2:], reduction="none"))
    evaluated, first, *_ = runs.metrics(run)
    assert "eval/accuracy" in evaluated and not any(key.startswith(("reward/", "critic/")) for key in first)
    assert first["actor/loss"] == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)
    shown = capsys.readouterr()
    assert f"loss: {first['actor/loss']:.3f} in the first step" in shown.out + shown.err

    runs.train(tmp_path / "resumed", settings, {"run.steps": 1})
    runs.assert_bit_equal(runs.tensors(runs.train(tmp_path / "resumed", settings) / "hf"), runs.tensors(run / "hf"))
    assert runs.read_state(run)["data_position"] == 9


def test_it_is_planned_and_rehearsed(tmp_path, settings):
    settings |= {"cluster.device": "cpu", "run.dir": tmp_path / "run", "rollout.samples_per_prompt": 3}
    plan = mindrl.plan(runs.EMPTY_RECIPE, **settings)
    assert not plan["problems"] and "critic" not in plan and list(plan["memory"][0]["phases"]) == ["update actor"]
    assert plan["no_effect"] == {"rollout.samples_per_prompt": "ray_ppo makes no rollouts"}
    assert [row["step"] for row in runs.metrics(mindrl.rehearse(runs.EMPTY_RECIPE, **settings))] == [1, 2, 3]
