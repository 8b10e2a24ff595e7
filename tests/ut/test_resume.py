"""A stopped run continues exactly, and nothing is lost."""

import json
import signal
import subprocess
import sys

import pytest

import mindrl
from mindrl import InputError, Stopped
from mindrl.cli import main
from mindrl.stages.loop import Loop
from tests.support import runs

pytestmark = pytest.mark.usefixtures("forked")
# Of a run that samples: six prompts, so that an epoch is two steps.
PROMPTS = [{"prompt": f"What is {number} + 1?"} for number in range(6)]
STATEFUL = {
    "algorithm": {"kl_coef": 0.1, "kl_target": 1e-6, "kl_horizon": 24, "updates_per_step": 2},
    "actor.optimizer": {"schedule": "linear", "warmup_steps": 1},
    "run.save_rollouts": True,
}


@pytest.fixture
def settings(tmp_path, tiny):
    data = runs.write_jsonl(tmp_path / "data.jsonl", PROMPTS)
    return lambda family="llama", steps=4: runs.sampling_settings(tiny(family), steps) | {"data.train": data}


def steps_kept(run):
    return [int(path.name[5:]) for path in sorted(run.glob("checkpoints/*"))]


def stop_in_step(monkeypatch, numbers):
    usual = Loop._step

    def step(loop):
        if number := numbers.get(loop.state.step + 1):
            signal.raise_signal(number)
        usual(loop)

    monkeypatch.setattr(Loop, "_step", step)


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", {"data.eval": "builtin:sums-eval", "eval.max_prompts": 3}),
        (
            "qwen3",
            {"stage": "ray_ppo", "critic.optimizer.lr": 1e-3, "critic.warmup_steps": 1, "model.dtype": "bfloat16"},
        ),
        (
            "deepseek_v3",
            {
                "cluster.devices": 2,
                "actor.parallel.ep": 2,
                "actor.moe.bias_update_rate": 0.01,
                "model.dtype": "float16",
            },
        ),
        ("llama", {"cluster.devices": 2, "algorithm.dynamic_sampling_rounds": 2, "actor.offload.optimizer": True}),
    ],
    ids=["grpo", "ppo", "ep", "distributed optimizer"],
)
@pytest.mark.slow_after(2)
def test_stopping_in_mid_epoch_and_at_its_end(tmp_path, monkeypatch, settings, family, extra):
    parts = settings(family), STATEFUL, extra
    unbroken = runs.train(tmp_path / "unbroken", *parts)
    stop_in_step(monkeypatch, {1: signal.SIGTERM, 2: signal.SIGINT})
    for step in (1, 2):
        with pytest.raises(Stopped, match=f"after step {step}"):
            runs.train(tmp_path / "broken", *parts)
    resumed = runs.train(tmp_path / "broken", *parts)
    runs.assert_same_results(resumed, unbroken)
    assert (resumed / "rollouts/step_0000004.jsonl").read_text() == (
        unbroken / "rollouts/step_0000004.jsonl"
    ).read_text()


def test_each_step_under_another_layout(tmp_path, tiny, rollouts):
    model, adam = tiny("deepseek_v3"), {"actor.optimizer": {"lr": 3e-3, "eps": 1e-3}}
    layouts = [(4, {"tp": 2, "ep": 2, "etp": 2}), (4, {"pp": 2, "vpp": 2}), (1, {}), (4, {"ep": 2})]
    for steps, (devices, parallel) in enumerate(layouts, 1):
        run = runs.train(
            tmp_path / "moved",
            runs.replay_settings(model, rollouts, steps),
            adam,
            {"cluster.devices": devices, "actor.parallel": parallel},
        )
    still = runs.train(tmp_path / "still", runs.replay_settings(model, rollouts, 4), adam)
    for state in (None, "exp_avg", "exp_avg_sq"):
        runs.assert_close_per_tensor(*(runs.tensors(runs.last_checkpoint(one), state) for one in (run, still)))


def test_a_finished_run_trains_nothing_until_its_steps_are_raised(tmp_path, settings, capsys):
    run = runs.train(tmp_path / "run", settings(steps=2))
    before = (run / "metrics.jsonl").read_text()
    runs.train(run, settings(steps=2))
    assert "trained nothing" in capsys.readouterr().out and (run / "metrics.jsonl").read_text() == before
    runs.assert_same_results(runs.train(run, settings()), runs.train(tmp_path / "unbroken", settings()))


def test_automatic_choices_are_kept(tmp_path, settings, monkeypatch):
    from patches.devices import cpu

    monkeypatch.setattr(cpu, "_fastest_gemm", lambda size: "default")
    first = runs.read_state(runs.train(tmp_path / "run", settings(steps=1)))
    monkeypatch.setattr(cpu, "_fastest_gemm", lambda size: "onednn")
    monkeypatch.setattr("mindrl.planning.budgets.cpu_token_budget", lambda *arguments: 1)
    second = runs.read_state(runs.train(tmp_path / "run", settings(steps=2)))
    assert (second["gemm"], second["token_budgets"]) == ("default", first["token_budgets"])


@pytest.mark.parametrize("key", ["run.seed", "data.shuffle", "model.path", "actor.freeze", "stage", "data.train"])
def test_an_unsound_change_is_refused_by_name(tmp_path, tiny, settings, key):
    run = runs.train(tmp_path / "run", settings(steps=1))
    values = {
        "run.seed": 1,
        "data.shuffle": False,
        "model.path": tiny(seed=1),
        "actor.freeze": ["norm"],
        "stage": "ray_ppo",
    }
    with pytest.raises(InputError, match=f"cannot resume .*: {key} "):
        runs.train(run, settings(), {key: values.get(key, "builtin:sums")})
    assert steps_kept(run) == [1] and len(runs.metrics(run)) == 1


def test_the_last_and_the_best_are_kept(tmp_path, tiny):
    rows = [{**row, "reward": row["reward"] + 5 * (row["step"] == 2)} for row in runs.random_rollouts(6)]
    replay = runs.write_jsonl(tmp_path / "rows.jsonl", rows)
    keep = {"run.best_metric": "reward/mean", "run.save_interval": 1}
    for steps, kept in ((5, [2, 4, 5]), (6, [2, 5, 6])):
        assert steps_kept(runs.train(tmp_path / "run", runs.replay_settings(tiny(), replay, steps), keep)) == kept
    with pytest.raises(InputError, match="did you mean reward/mean"):
        runs.train(tmp_path / "typo", runs.replay_settings(tiny(), replay), {"run.best_metric": "reward/maen"})


def test_starting_again_moves_the_earlier_run_aside(tmp_path, settings):
    run = runs.train(tmp_path / "run", settings(steps=2))
    runs.train(run, settings(steps=1), {"run.resume": "never"})
    assert (steps_kept(run), steps_kept(run / "previous/1"), len(runs.metrics(run))) == ([1], [2], 1)
    with pytest.raises(InputError, match="inside the run's own folder"):
        runs.train(run, settings(), {"run.resume": "never", "model.path": run / "hf"})


def test_resuming_from_a_path(tmp_path, settings):
    every = {"run.save_interval": 1, "run.keep_checkpoints": 9}
    run = runs.train(tmp_path / "run", settings(), every)
    start = {"run.resume": run / "checkpoints/step_0000002"}
    for steps in (3, 4):  # the second goes on from the first
        branch = runs.train(tmp_path / "branch", settings(steps=steps), start)
    assert steps_kept(branch) == [3, 4]
    runs.assert_bit_equal(runs.tensors(branch / "hf"), runs.tensors(run / "hf"))
    runs.train(run, settings(steps=3), every, start)
    assert (steps_kept(run), steps_kept(run / "previous/1"), len(runs.metrics(run))) == ([1, 2, 3], [3, 4], 3)


def test_convert_and_eval_accept_a_checkpoint(tmp_path, settings):
    evaluation = {"data.eval": "builtin:sums-eval", "eval.max_prompts": 8}
    spread = {"cluster.devices": 2, "actor.parallel.tp": 2, "actor.optimizer.lr": 0.05}
    run = runs.train(tmp_path / "run", settings(steps=1), evaluation, spread)
    assert main(["convert", str(runs.last_checkpoint(run)), str(tmp_path / "hf"), "--verify"]) == 0
    runs.assert_bit_equal(runs.tensors(tmp_path / "hf"), runs.tensors(run / "hf"))
    before, after = (row["eval/reward"] for row in runs.metrics(run))
    for choice in ({"model.path": runs.last_checkpoint(run)}, {"run.resume": run}):
        assert mindrl.evaluate(runs.EMPTY_RECIPE, **settings() | evaluation | choice)["eval/reward"] == after != before


def test_a_newer_checkpoint_is_refused(tmp_path, settings):
    run = runs.train(tmp_path / "run", settings(steps=1))
    (runs.last_checkpoint(run) / "state.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(InputError, match="upgrade mindrl"):
        runs.train(run, settings())


def test_two_runs_cannot_share_a_folder(tmp_path, settings):
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold, tmp_path / ".lock"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match="another run is using"):
            runs.train(tmp_path, settings())
        other.communicate(b"\n")


def test_a_checkpoint_that_another_run_saves_during_start_up_is_not_passed_over(tmp_path, settings, monkeypatch):
    from mindrl.driver import train

    def after_another_run(*arguments, **options):
        monkeypatch.setattr(train, "open_session", open_session)
        runs.train(tmp_path / "run", settings(steps=1))
        return open_session(*arguments, **options)

    open_session = train.open_session
    monkeypatch.setattr(train, "open_session", after_another_run)
    with pytest.raises(InputError, match="another run saved a checkpoint"):
        runs.train(tmp_path / "run", settings(steps=2))
    assert runs.read_state(tmp_path / "run")["step"] == 1


def test_a_tiny_models_gemm_does_not_depend_on_a_timing(monkeypatch):
    from patches.devices import cpu

    monkeypatch.setattr(cpu, "_clearly_faster", lambda first, second: True)
    assert [cpu._fastest_gemm(size) for size in (40, 255, 256)] == ["default", "default", "onednn"]
