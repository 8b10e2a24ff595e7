import json

import pytest

from mindrl.cli import main
from mindrl.reporting.console import step_line
from tests.support import runs

ROWS = [{"step": step, "actor/loss": loss, "reward/mean": step / 10} for step, loss in enumerate([1.0, 0.5, -0.25], 1)]


@pytest.fixture(params=["folder", "log"])
def check(request, tmp_path, capsys):
    def run(*arguments, rows=ROWS, baseline=None):
        runs.write_jsonl(tmp_path / "metrics.jsonl", [{"step": 0, "eval/accuracy": 0.1}, *rows])
        lines = [step_line(row["step"], 3, {key: value for key, value in row.items() if key != "step"}) for row in rows]
        (tmp_path / "train.log").write_text(
            "\n".join([*lines, f'step 1, best: "{lines[0].replace(": 1 |", ": 9 |")}"'])
        )
        (tmp_path / "baseline.json").write_text(json.dumps(baseline))
        options = ["--baseline", str(tmp_path / "baseline.json")] if baseline is not None else []
        code = main(
            ["check", str(tmp_path if request.param == "folder" else tmp_path / "train.log"), *options, *arguments]
        )
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("baseline", "code", "message"),
    [
        ({"lm loss": [1.01, 0.5, -0.254], "throughput": []}, 0, "skipped throughput"),
        ({"lm loss": [1.0, 0.52, 0.25]}, 1, "step 2 is 0.5, not within 2% of 0.52"),
        ({"lm loss": [1.0, 0.5, -0.25, 0.1]}, 1, "no step 4"),
        ({"actor/kl": [1.0]}, 1, "no such curve"),
        ({"lm loss": []}, 1, "nothing was compared"),
        ({"lm loss": ["1"]}, 2, "list of finite numbers"),
    ],
)
def test_baselines(check, baseline, code, message):
    found, output = check(baseline=baseline)
    assert found == code and message in output


@pytest.mark.parametrize(
    ("condition", "code"),
    [
        ("min(actor/loss) < 0", 0),
        ("max(lm loss) < 1", 1),
        ("mean(reward/mean[-2:]) > mean(reward/mean[:2])", 0),
        ("median(actor/loss) == 0.5", 0),
        ("last(reward/mean) <= first(reward/mean)", 1),
        ("min(absent) < 1", 1),
        ("min(actor/loss[5:]) < 1", 1),
        ("sum(actor/loss) < 1", 2),
        ("__import__('os').getpid() > 0", 2),
    ],
)
def test_conditions(check, condition, code):
    assert check(condition)[0] == check(condition, baseline={"lm loss": [1.0]})[0] == code


def test_nan_never_passes(check):
    rows = [ROWS[0], {"step": 2, "actor/loss": float("nan")}]
    assert check(rows=rows, baseline={"lm loss": [1.0, 0.5]})[0] == check("min(actor/loss) < 5", rows=rows)[0] == 1


def test_recording_prefers_the_value_loss(check, tmp_path):
    assert (
        check(
            "--record", rows=[{**row, "critic/vf_loss": 7} for row in ROWS], baseline={"lm loss": [0], "throughput": []}
        )[0]
        == 0
    )
    assert json.loads((tmp_path / "baseline.json").read_text()) == {"lm loss": [7, 7, 7], "throughput": []}
