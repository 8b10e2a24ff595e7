"""The loop, checkpoints, the planner and rehearsals serve a stage by what it declares."""

import re
import sys
from types import ModuleType

import pytest
import torch

import mindrl
from mindrl.config import stages
from mindrl.config.stages import STAGES
from tests.support import own_stage, plain_rl, runs, tiny_models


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


def test_the_stage_in_the_manual_trains_on_each_groups_best_response(tmp_path, tiny, monkeypatch):
    declaration, code = re.findall(r"(?s)```python\n(.*?)```", (runs.ROOT / "docs/adding-a-stage.md").read_text())
    module = ModuleType("mindrl.stages.best_of_n")
    exec(code, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(STAGES, "ray_grpo", eval(declaration, vars(stages)))
    run = runs.train(tmp_path, runs.sampling_settings(tiny(), 1), {"run.save_rollouts": True, "algorithm.kl_coef": 0.1})

    rows, model = runs.read_jsonl(run / "rollouts/step_0000001.jsonl"), tiny_models.load(tiny())
    best = [max(rows[start : start + 4], key=lambda row: row["reward"]) for start in (0, 4, 8)]
    expected = -torch.cat([plain_rl.scores(model, row)[0] for row in best]).mean().item()
    assert runs.metrics(run)[0]["actor/loss"] == pytest.approx(expected, rel=1e-5)
    assert "algorithm.kl_coef has no effect: ray_grpo has no reference" in (run / "train.log").read_text()
