import json
import sys
import threading

import pytest

import mindrl
from mindrl.config.loading import load_recipe
from mindrl.reporting import trackers
from tests.support import runs

SECRETS = {"HF_TOKEN": "hf_0123456789abcdef", "WANDB_API_KEY": "f" * 40, "JUDGE": "http://me:pa55word@127.0.0.1:1/"}
RECIPE = """
run: {trackers: [tensorboard, wandb], wandb: {mode: offline, project: mine}}
cluster: {device: cpu, env: {HF_TOKEN: '${oc.env:HF_TOKEN}', DB_PASSWORD: in-the-recipe, MAX_TOKENS: '100000000'}}
reward:
  verifiers:
    - name: REWARD:judged
      options: {answer_key: ground_truth, url: '${oc.env:JUDGE}', headers: {api_key: '${oc.env:PLAIN_NAME}'}}
"""
REWARD = """
def judged(response, answer_key, url, headers):
    if len(response) % 4 == 1:
        raise ValueError(f"{url} refused {headers}")
    return len(set(response))
"""


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        # LevelDB's log: blocks of 32 KiB, of pieces that each have a checksum, a length and a kind.
        content, position, record = path.read_bytes(), 7, b""
        while position + 7 <= len(content):
            if (room := -position % 2**15) < 7:
                position += room
            size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
            record, position = record + content[position + 7 : position + 7 + size], position + 7 + size
            if kind in (1, 4):
                yield Record.FromString(record)
                record = b""


def test_both_get_every_step_of_a_resumed_run_and_no_secret_is_stored(tmp_path, tiny, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    own = {f"WANDB_{kind}_DIR": str(tmp_path / "home") for kind in ("CONFIG", "CACHE", "DATA")}
    for name, value in {**SECRETS, **own, "PLAIN_NAME": "sk-not-named-as-one"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "reward.py").write_text(REWARD)
    (recipe := tmp_path / "recipe.yaml").write_text(RECIPE.replace("REWARD", str(tmp_path / "reward.py")))
    for steps in (1, 2):
        settings = {
            key: value for key, value in runs.sampling_settings(tiny(), steps).items() if "verifiers" not in key
        }
        run = mindrl.train(recipe, **settings, **{"run.dir": tmp_path / "run"})

    expected = [(row["step"], pytest.approx(row["actor/grad_norm"])) for row in runs.metrics(run)]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("actor/grad_norm")] == expected and len(expected) == 2
    records = list(wandb_records(run))
    rows = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records if r.history.item
    ]
    assert [(row["step"], row["actor/grad_norm"]) for row in rows] == expected
    assert len({(r.run.project, r.run.run_id) for r in records if r.run.project}) == 1

    stored = b"".join(path.read_bytes() for path in run.rglob("*") if path.is_file())
    for secret in (*SECRETS.values(), "pa55word", "in-the-recipe", "sk-not-named-as-one"):
        assert secret.encode() not in stored
    assert "${oc.env:JUDGE} refused" in (run / "train.log").read_text()
    monkeypatch.setenv("DB_PASSWORD", "in-the-recipe")
    again = load_recipe(run / "recipe.yaml", {})
    assert (again.cluster, again.reward) == ((first := load_recipe(recipe, settings)).cluster, first.reward)


def test_a_tracker_that_is_absent_fails_or_hangs_does_not_stop_the_run(tmp_path, tiny, rollouts, monkeypatch, capsys):
    def fails_later(steps, *unused):
        next(steps)
        raise ConnectionError("gone")

    settings, released = runs.replay_settings(tiny(), rollouts, 3), threading.Event()
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setitem(trackers._SENDERS, "tensorboard", fails_later)
    assert len(runs.metrics(runs.train(tmp_path / "a", settings, {"run.trackers": ["wandb", "tensorboard"]}))) == 3
    monkeypatch.setitem(trackers._SENDERS, "wandb", lambda *unused: released.wait())
    monkeypatch.setattr(trackers, "_CLOSING_SECONDS", 0.1)
    assert (runs.train(tmp_path / "b", settings, {"run.trackers": "wandb"}) / "hf").exists()
    released.set()
    error = capsys.readouterr().err
    assert "pip install wandb" in error and "(ConnectionError: gone)" in error and "wandb did not finish" in error
