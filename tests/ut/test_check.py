import json

import pytest

from mindrl.cli import main
from mindrl.reporting.baselines import Baseline
from mindrl.reporting.console import step_line
from mindrl.reporting.curves import read_curves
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
        ({"lm loss": [None, 0.5]}, 0, "1 steps within"),
        ({"lm loss": [None]}, 2, "list of finite numbers"),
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


MEGATRON_LOG = "".join(
    f" [2026-01-05 10:00:0{step}] iteration {step:8d}/       7 | consumed samples: {8 * step:8d} | "
    f"elapsed time per iteration (ms): {1000 / speed:.1f} | "
    f"throughput per GPU (TFLOP/s/GPU): {speed} | learning rate: 1.0E-06 | lm loss: {2 / step:.6E} | grad norm: 1.5 |\n"
    for step, speed in enumerate([1.0, 50.0, 50.0, 50.0, 50.0, 100.0, 110.0], 1)
) + "".join(
    f"[Rank {rank}] (after 1 iterations) memory (MB) | allocated: 1000.5 | max allocated: {peak} | reserved: 9.0\n"
    for rank, peak in ((1, 3000.0), (0, 2000.0))
)


def memory(rank, allocated, peak):
    return {"rank": rank, "allocated memory": allocated, "max allocated memory": peak}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("baseline", "code", "message"),
    [
        ({"lm loss": [2.0, 1.0, 0.67]}, 0, "3 steps within 2%"),
        ({"lm loss": [2.0, 1.0, 0.67], "lm loss margin": 0.001}, 1, "step 3"),
        ({"throughput": [900] * 5 + [110, 110]}, 0, "is 105, against 110"),
        ({"throughput": [1] * 5 + [111, 111]}, 1, "more than 5% below 111"),
        ({"throughput": [1] * 8}, 1, "no step 8"),
        ({"throughput": [1] * 5}, 1, "no step after the 5 of warm-up"),
        ({"time info": [1] * 5 + [9.2, 9.2]}, 0, "is 9.55, against 9.2"),
        ({"time info": [1] * 5 + [9, 9]}, 1, "more than 5% above 9"),
        ({"time info": [1] * 5 + [9, 9], "time info margin": 0.1}, 0, "against 9"),
        ({"grad norm": [1.4, 1.65]}, 0, "2 steps within 10%"),
        ({"memo info": [memory(0, 950, 1900), memory(1, 9000, 9000)]}, 0, "4 figures"),
        ({"memo info": [memory(0, 950, 1900), memory(1, 9000, 2700)]}, 1, "rank 1's max allocated memory is 3000"),
        ({"memo info": [memory(2, 950, 1900)]}, 1, "lacks a memory line of rank 2"),
        ({"memo info": [{"rank": 0}]}, 2, "objects with rank"),
    ],
)
def test_a_megatron_log(tmp_path, capsys, encoding, baseline, code, message):
    (tmp_path / "log").write_text(MEGATRON_LOG, encoding=encoding)
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    assert main(["check", str(tmp_path / "log"), "--baseline", str(tmp_path / "baseline.json")]) == code
    assert message in "".join(capsys.readouterr())


def test_mindspeeds_grad_norm_and_milliseconds_meet_our_metrics(check, tmp_path):
    rows = [{"step": step, "actor/grad_norm": 2.0, "time/step": 0.5} for step in range(1, 8)]
    baseline = {"grad norm": [2.2] * 7, "time info": [480] * 7}
    assert check("mean(time info) == 500", rows=rows, baseline=baseline)[0] == 0
    assert "not within 5% of 2.2" in check("--tolerance=0.05", rows=rows, baseline=baseline)[1]
    assert "is 500, more than 5% above 470" in check(rows=rows, baseline={"time info": [470] * 7})[1]
    (band,) = Baseline(tmp_path / "baseline.json", None).bands(read_curves(tmp_path))
    assert (band.metric, band.low[0], band.high[0]) == ("time/step", 0.47, pytest.approx(0.4935))
    assert check("--record", rows=rows, baseline=baseline)[0] == 0
    assert json.loads((tmp_path / "baseline.json").read_text()) == {"grad norm": [2] * 7, "time info": [500] * 7}


def test_a_mindspeed_log_behind_rays_prefix(tmp_path):
    line = "\x1b[36m(train pid=7)\x1b[0m 2026-01-05 10:00:00,1 - INFO - [2026-01-05 10:00:00] iteration: {} / 2 | {}\n"
    fields = "actor/pg_loss : 0.0100 | critic/vf_loss : {} "
    (tmp_path / "log").write_text(line.format(1, fields.format(4.0)) + line.format(2, fields.format(3.0)))
    assert main(["check", str(tmp_path / "log"), "mean(lm loss) == 3.5"]) == 0


def test_a_run_logs_throughput_and_memory_and_passes_the_baseline_that_it_records(tiny, tmp_path, capsys):
    run, path = runs.train(tmp_path / "run", runs.sampling_settings(tiny(), steps=6)), tmp_path / "baseline.json"
    assert main(["check", str(run), "--baseline", str(path), "--record"]) == 0
    baseline = json.loads(path.read_text())
    assert len(baseline["throughput"]) == 6 and baseline["memo info"][0]["max allocated memory"] > 100
    capsys.readouterr()
    assert main(["check", str(run / "train.log"), "--baseline", str(path), "min(perf/tokens_per_second) > 0"]) == 0
    assert capsys.readouterr().out.count("ok ") == 5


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
