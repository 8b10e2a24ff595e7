"""The bundled recipes, and the system tests that guard them."""

import functools
import json
import re
import subprocess

import pytest

import mindrl
from mindrl.cli import hydra_main, main
from mindrl.config.loading import BUNDLED, load_recipe
from mindrl.data import hub
from mindrl.data.rows import read_rows
from mindrl.rewards.math_answers import math
from tests.support import public_sets, runs, tiny_models

ST = runs.ROOT / "tests/st"
LIBRARY = sorted(BUNDLED.glob("library/*.yaml"))
NAME = re.compile(
    r"(?P<algorithm>ppo|grpo|dapo)-(?P<task>[a-z0-9]+)-(?P<model>[a-z0-9.-]+)-(?P<context>\d+)k"
    r"-(?P<nodes>\d+)n(?P<each>\d+)g-(?P<backend>megatron|fsdp2)(?P<sizes>((tp|pp|cp|ep)\d+)+)(lora)?"
)
# Published with each model. Qwen3.5's is without its vision tower and MTP layer.
PARAMETERS = {"llama3.2-1b": 1.24, "qwen2.5-7b": 7.62, "qwen2.5-32b": 32.8, "qwen3-30b-a3b": 30.5, "qwen3-32b": 32.8}
PARAMETERS["qwen3.5-35b-a3b"] = 34.66


@functools.cache
def plan_of(path):
    # Its own teacher is the result of another run.
    teacher = {"teacher.path": runs.SMOLLM} if path.stem == "distill-sums" else {}
    return mindrl.plan(path.stem, **teacher)


def script_name(path):
    return path.stem.replace("-", "_")


@pytest.mark.parametrize("path", sorted(BUNDLED.rglob("*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_is_valid_and_has_a_launcher_and_a_system_test(path):
    plan, name = plan_of(path), script_name(path)
    assert not (plan["problems"] or plan["no_effect"] or plan["unsupported"] or plan["warnings"])
    assert path.stem in (runs.ROOT / f"shell_scripts/{name}.sh").read_text()
    assert (ST / f"shell_scripts/{name}.sh").exists()
    assert path not in LIBRARY or (ST / f"baseline_results/{name}.json").exists()


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.stem)
def test_a_library_recipe_is_what_its_name_says(path):
    name, recipe, plan = NAME.fullmatch(path.stem), load_recipe(path, {}), plan_of(path)
    assert name, "algorithm-task-model-context-NnGg-strategy"
    algorithm = (
        "ppo" if recipe.stage == "ray_ppo" else "dapo" if recipe.algorithm.dynamic_sampling_rounds > 1 else "grpo"
    )
    assert (name["algorithm"], name["backend"]) == (algorithm, recipe.actor.backend)
    assert name["task"] in recipe.data.train.lower()
    assert int(name["context"]) * 1024 == recipe.data.max_prompt_tokens + recipe.rollout.max_new_tokens
    assert (int(name["nodes"]), int(name["each"])) == (len(plan["nodes"]), recipe.cluster.devices_per_node)
    sizes = {kind: int(size) for kind, size in re.findall(r"([a-z]+)(\d+)", name["sizes"])}
    assert all(sizes.get(kind, 1) == plan["actor"]["parallel"][kind] for kind in ("tp", "pp", "cp", "ep"))
    assert plan["parameters"] / 1e9 == pytest.approx(PARAMETERS.get(name["model"], 671), rel=0.005)


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.stem)
def test_a_library_recipe_reads_and_grades_public_data(tmp_path, monkeypatch, path):
    monkeypatch.setattr(hub, "download", lambda name, *patterns, **options: public_sets.write(name, tmp_path))
    recipe = load_recipe(path, {})
    [train], [held_out] = read_rows(recipe.data.train, recipe.data), read_rows(recipe.data.eval, recipe.data, False)
    assert (train.prompt, held_out.prompt) == (public_sets.TRAINING, public_sets.HELD_OUT)
    assert [verifier.name for verifier in recipe.reward.verifiers] == ["math"]
    assert recipe.run.eval_interval
    for row, right in ((train, 42), (held_out, 25)):
        assert [math(rf"So it is \boxed{{{one}}}.", row.answer, row.prompt) for one in (right, 7)] == [1, 0]


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.stem)
def test_a_library_recipe_fits_with_its_engine_awake(path):
    plan = plan_of(path)
    [pool], engine = plan["memory"], plan["sampler"]["memory"]
    assert pool["phases"]["probe"]["total"] > engine["allowed"] and engine["sequences"] >= 8
    assert max(phase["total"] for phase in pool["phases"].values()) < 0.9 * plan["hardware"]["memory"]


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.stem)
@pytest.mark.slow_after(1)
def test_a_library_recipe_rehearses_to_its_baseline(forked, tmp_path, path):
    """Its system test, on forked ranks."""
    absent = dict.fromkeys(("model.tokenizer", "data.train", "data.eval"), tmp_path / "absent")
    folder = mindrl.rehearse(path, **absent, run={"dir": tmp_path})
    assert main(["check", str(folder), "--baseline", str(ST / f"baseline_results/{script_name(path)}.json")]) == 0


@pytest.mark.parametrize(("fault", "code"), [("1", 0), ("-1", 1), ("1.1", 1)])
def test_a_wrong_sign_or_scale_in_the_loss_fails_a_system_test(tmp_path, monkeypatch, fault, code):
    """The PPO system test's config and baseline, with every role in this process."""
    (tmp_path / "fault.py").write_text(
        f"from mindrl.algorithms.policy_losses import ppo\ndef loss(*arguments): return {fault} * ppo(*arguments)"
    )
    monkeypatch.setenv("MODEL", str(tiny_models.save(tmp_path / "policy", "llama")))
    monkeypatch.setenv("REWARD_MODEL", str(tiny_models.save(tmp_path / "reward", "llama", seed=1, scalar_head=True)))
    name = "ray_ppo_full_llama32_1b_tp1pp1"
    overrides = [f"{role}.devices=null" for role in ("rollout", "reference", "critic", "reward_model")]
    overrides += ["cluster.devices=1", "cluster.device=cpu", "rollout.max_new_tokens=12", "run.steps=3"]
    overrides += ["actor.optimizer={lr: 1.0e-4, eps: 1.0e-4}", "critic.optimizer={lr: 1.0e-3, eps: 1.0e-4}"]
    overrides += [f"algorithm.policy_loss={tmp_path}/fault.py:loss", f"run.dir={tmp_path}/run"]
    assert hydra_main([f"--config-dir={ST}/configs", f"--config-name={name}", *overrides]) == 0
    baseline = json.loads((ST / f"baseline_results/{name}.json").read_text())
    (tmp_path / "first.json").write_text(json.dumps({key: values[:3] for key, values in baseline.items()}))
    assert main(["check", str(tmp_path / "run"), "--baseline", str(tmp_path / "first.json")]) == code


@pytest.mark.parametrize(
    ("chosen", "code", "summary"), [([], 1, "2 system"), (["good"], 0, "1 system"), (["x"], 1, "0 s")]
)
def test_the_runner_goes_on_after_a_failure_and_fails_if_nothing_ran(tmp_path, chosen, code, summary):
    (tmp_path / "shell_scripts").mkdir()
    (tmp_path / "shell_scripts/bad.sh").write_text("exit 3")
    (tmp_path / "shell_scripts/good.sh").write_text("true")
    (tmp_path / "run.sh").write_text((ST / "run.sh").read_text())
    result = subprocess.run(["bash", tmp_path / "run.sh", *chosen], capture_output=True, text=True)
    assert result.returncode == code and summary in result.stdout


@pytest.mark.parametrize("own", [{"data.train": "mine.jsonl"}, {"data": {"train": "mine.jsonl"}}])
def test_ones_own_training_data_needs_no_hub(own):
    recipe = load_recipe(LIBRARY[0], own)
    assert not recipe.eval_sets and "left out" in recipe.provenance.warnings[0]
    assert load_recipe(LIBRARY[0], {**own, "data.eval": "held-out.jsonl"}).eval_sets == {"": "held-out.jsonl"}
