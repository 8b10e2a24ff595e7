"""Each example's own command, with a tiny model."""

import ast
import runpy
import shlex
import sys

import pytest
import torch

from checkpoint_convert.family import known_families
from mindrl.cli import main
from tests.support import plain_rl, runs, tiny_models
from tests.support.sandboxes import needs_sandbox

EXAMPLES = runs.ROOT / "examples"


@pytest.fixture(autouse=True)
def beside_the_examples(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    monkeypatch.chdir(tmp_path)


def commands(name):
    text = ast.get_docstring(ast.parse((EXAMPLES / f"{name}.py").read_text()))
    return [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("mindrl ")]


def train(name, model, tmp_path, *more):
    small = [f"model.path={model}", "run.steps=1", "run.save_rollouts=true", "data.eval=null", "cluster.device=cpu"]
    assert main([*commands(name)[0], *small, "actor.optimizer.betas=[0, 0.999]", *more]) == 0
    (run,) = tmp_path.glob("runs/*")
    return run, runs.read_jsonl(run / "rollouts/step_0000001.jsonl")


def test_every_example_is_run_here():
    assert {f"test_{path.stem}" for path in EXAMPLES.glob("*.py")} <= globals().keys()


def test_reward(tmp_path, tiny):
    run, rows = train("reward", tiny(), tmp_path)
    assert all((row["reward"] > 0) == any(map(str.isdigit, row["response"])) for row in rows)
    assert "reward/last_number/acc" in runs.metrics(run)[0]
    last_number = runpy.run_path(str(EXAMPLES / "reward.py"))["last_number"]
    assert [last_number(text, "1,800")["score"] for text in ("2 or 1,800.", "1800 or 2", "no")] == [1, 0.1, 0]


def test_environment(tmp_path, tiny):
    run, rows = train("environment", tiny(), tmp_path)
    assert runs.metrics(run)[0]["reward/environment/turns"] > 1
    assert any("higher." in row["response"] and row["reward"] < 0 and 0 in row["loss_mask"] for row in rows)


def test_agent(tmp_path, tiny):
    pytest.importorskip("smolagents")
    few = "rollout.prompts_per_step=1", "rollout.samples_per_prompt=2", "rollout.max_model_len=8192"
    run, rows = train("agent", tiny(max_position_embeddings=8192), tmp_path, *few)
    assert runs.metrics(run)[0]["reward/agent/calls"] == 4 and {row["reward"] for row in rows} == {0}
    assert any("Add two whole numbers" in turn["text"] for turn in rows[0]["turns"])


@needs_sandbox
def test_fix_the_code(tmp_path, tiny):
    run, rows = train("fix_the_code", tiny(), tmp_path, "rollout.prompts_per_step=1", "rollout.samples_per_prompt=2")
    assert all(row["reward"] == 0 for row in rows) and "reward/code/score" in runs.metrics(run)[0]
    episode = runpy.run_path(str(EXAMPLES / "fix_the_code.py"))["FixTheCode"]()
    episode.reset("", None, {"test_list": ["assert add(1) == 3", "assert add(5) == 7"]})
    assert "NameError" in episode.step("```python\ndef add(x): return y + 2\n```").observation
    assert episode.step("```python\ndef add(x): return 3\n```").observation is None


def test_loss(tmp_path, tiny):
    run, rows = train("loss", tiny(), tmp_path, f"reward.verifiers=[{runs.REWARDS}:digits]")
    model, total = tiny_models.load(tiny()), 0
    for row in rows:
        if row["reward"] == max(other["reward"] for other in rows if other["group"] == row["group"]) > 0:
            total -= plain_rl.scores(model, row)[0].sum().item()
    assert runs.metrics(run)[0]["actor/loss"] == pytest.approx(
        total / sum(len(r["response_ids"]) for r in rows), rel=1e-4
    )


def test_family(tmp_path, forked, monkeypatch, request):
    request.addfinalizer(known_families.cache_clear)
    monkeypatch.setitem(tiny_models.FAMILIES, "phi3", {})
    folder = tiny_models.save(tmp_path / "phi", "phi3")
    ranks = "cluster.devices=2", "actor.parallel.tp=2", "actor.optimizer.clip_grad=0"
    run, rows = train("family", folder, tmp_path, f"reward.verifiers=[{runs.REWARDS}:digits]", *ranks)
    actor = plain_rl.Learner(tiny_models.load(folder), lr=1e-5, eps=1e-8, weight_decay=0.0)
    assert runs.metrics(run)[0]["actor/grad_norm"] == pytest.approx(plain_rl.grpo_step(actor, None, rows)[1], rel=1e-4)
    before, after = (tiny_models.load(one).state_dict() for one in (folder, run / "hf"))
    assert all(0 < (after[name] - tensor).abs().max() < 2e-5 for name, tensor in before.items())

    known_families.cache_clear()
    convert = commands("family")[1]
    assert main([convert[0], str(folder), *convert[2:]]) == 0
    assert torch.equal(runs.tensors(tmp_path / "phi-tp2")["lm_head.weight"], before["lm_head.weight"])


@pytest.mark.slow
def test_sweep(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["sweep.py", str(tiny(num_hidden_layers=1))])
    runpy.run_path(str(EXAMPLES / "sweep.py"), run_name="__main__")
    assert "lr-3e-06, lr-1e-05" in (tmp_path / "runs/sweep/report.html").read_text()


def test_a_wrong_family_is_named(tmp_path, capsys):
    (tmp_path / "empty.py").write_text("")
    assert (
        main(["plan", "quickstart", "model.family=empty.py"]) == main(["plan", "quickstart", "model.family=no.py"]) == 2
    )
    assert "must set FAMILY" in (error := capsys.readouterr().err) and "cannot load the family in no.py" in error
