import pytest

import mindrl
from mindrl.cli import main
from mindrl.config.loading import load_recipe
from mindrl.config.schema import Parallel
from mindrl.rehearsal.shrink import shrinking_overrides
from tests.support import runs


@pytest.fixture
def rehearse(tiny, tmp_path, capsys):
    def run(reward="def score(response): return 0.0", **settings):
        (tmp_path / "reward.py").write_text(reward)
        own = {"reward.verifiers": [f"{tmp_path}/reward.py:score"], "actor.optimizer.lr": 1e-6}
        code = main(
            [
                "train",
                "--rehearse",
                *runs.as_arguments(tmp_path / "run", runs.sampling_settings(tiny(), 500), own, settings),
            ]
        )
        return code, "".join(capsys.readouterr())

    return run


def test_flat_rewards_are_varied_and_the_real_run_is_left_alone(rehearse, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text("the real run's")
    code, output = rehearse()
    assert code == 0 and "run.steps: 500 -> 3" in output and "the rehearsal passed" in output
    assert "not on this machine" not in output and (tmp_path / "run/metrics.jsonl").read_text() == "the real run's"
    rows = runs.metrics(tmp_path / "run/rehearsal")
    assert [row["reward/mean"] for row in rows] == [0, 0, 0] and min(row["actor/grad_norm"] for row in rows) > 0


@pytest.mark.parametrize(
    ("settings", "code", "message"),
    [
        ({"reward": "def score(response): return 1 / (sum(map(ord, response)) % 7)"}, 1, "a verifier raised on"),
        ({"reward": "def score(response): return 1 / 0"}, 1, "failed on 12 of 12 samples"),
        ({"reward": "def score(response): return 'good'"}, 1, "returned 'good'"),
        ({"reward": "def score(:"}, 2, "SyntaxError"),
        ({"actor.optimizer.lr": 0}, 1, "no weight changed"),
        ({"actor.parallel.tp": 3, "cluster.devices": 3}, 2, "attention heads"),
    ],
)
def test_what_a_rehearsal_finds(rehearse, settings, code, message):
    found, output = rehearse(**settings)
    assert found == code and message in output


def test_every_row_of_the_real_data_is_checked_against_the_real_lengths(rehearse, tmp_path):
    rows = [{"prompt": "1 + 1"}] * 99 + [{"prompt": "1" * 200}]
    data = runs.write_jsonl(tmp_path / "data.jsonl", rows)
    code, output = rehearse(**{"data.train": data, "rollout.max_new_tokens": 400})
    assert code == 2 and "data.jsonl:100" in output


def test_files_that_are_not_here_are_replaced_and_named(rehearse):
    absent = {"model.path": "/nowhere/model", "data.train": "/nowhere/data.jsonl", "data.prompt_key": "task"}
    code, output = rehearse(**absent, **{"reward.verifiers": ["/nowhere/reward.py:score"]})
    assert code == 0
    for name in ("the tokenizer of /nowhere/model", "/nowhere/data.jsonl", "/nowhere/reward.py:score"):
        assert f"{name} is not on this machine" in output


def test_a_replay_rehearses_on_its_own_rollouts(tiny, rollouts, tmp_path):
    settings = runs.replay_settings(tiny("mixtral"), rollouts, steps=4)
    folder = mindrl.rehearse(runs.EMPTY_RECIPE, **settings, **{"run.dir": tmp_path})
    assert load_recipe(folder / "recipe.yaml", {}).replays and len(runs.metrics(folder)) == 3


@pytest.mark.parametrize(
    ("real", "devices", "small", "processes"),
    [
        ({"tp": 4, "pp": 8, "ep": 32}, 256, {"tp": 2, "pp": 2, "ep": 2}, 4),
        ({"tp": 8, "cp": 4}, 64, {"tp": 2, "cp": 2}, 4),
        ({"pp": 4, "vpp": 3}, 4, {"pp": 2, "vpp": 2}, 2),
        ({"tp": 4, "ep": 2, "etp": 4}, 8, {"tp": 2, "ep": 2, "etp": 2}, 4),
        ({}, 8, {}, 2),
    ],
)
def test_the_kinds_of_parallelism_that_are_kept(real, devices, small, processes):
    recipe = load_recipe(runs.EMPTY_RECIPE, {"model.path": "x", "actor.parallel": real, "cluster.devices": devices})
    overrides = shrinking_overrides(recipe)
    assert (overrides["actor.parallel"], overrides["cluster"]["devices"]) == (Parallel(**small).model_dump(), processes)
