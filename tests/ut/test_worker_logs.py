"""From a rank's spool to the run's folder. test_ray.py has the same on Ray, and on two nodes."""

from contextlib import closing, contextmanager

import pytest

from mindrl import RunError
from mindrl.cluster.logs import LoggedRank, WorkerLogs
from mindrl.config.schema import Recipe
from mindrl.errors import WorkerError
from mindrl.reporting.spool import SpoolReader, open_log, spool
from mindrl.stages.loop import Loop
from tests.support import runs

RECIPE = Recipe.model_validate({"model": {"path": "m"}, "cluster": {"env": {"JUDGE_API_KEY": "sk-0123456789"}}})
RANK = LoggedRank(["actor", "reference"], 3, "node7", 42)


@contextmanager
def followed(logs):
    with closing(logs), spool() as folder, logs.following(SpoolReader(RECIPE, [folder]), {folder: RANK}):
        yield


def test_a_secret_that_arrives_in_two_writes_is_hidden_and_no_raw_copy_stays():
    with spool() as folder, closing(SpoolReader(RECIPE, [folder])) as reader, open_log("worker") as file:
        file.write("你好\nkey sk-01234".encode())
        assert reader.read(False) == [(folder, "worker", "你好\n")] and not list(folder.iterdir())
        assert reader.read(False) == []
        file.write(b"56789\nlast words")
        assert reader.read(True) == [(folder, "worker", "key ${oc.env:JUDGE_API_KEY}\nlast words\n")]
    assert not folder.exists()


def test_all_of_a_long_log_arrives(tmp_path):
    text, logs = "".join(f"line {number}\n" for number in range(10**6)), WorkerLogs(RECIPE)
    logs.folder = tmp_path
    with followed(logs), open_log("sglang") as file:
        file.write(text.encode())
    header, _, found = (tmp_path / "actor+reference/rank_3.sglang.log").read_text().partition("\n")
    assert header.endswith("rank 3 is process 42 on node7 ===") and (found == text) is True


@pytest.mark.parametrize("fails", [False, True])
def test_without_a_runs_folder_the_logs_stay_only_if_a_message_names_them(tmp_path, monkeypatch, fails):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with followed(logs := WorkerLogs(RECIPE)), open_log("worker") as file:
        file.write(b"said\n")
        named = [logs.for_failure(RANK.roles, RANK.rank)] if fails else []
    assert list(tmp_path.rglob("*.log")) == named and len(list(tmp_path.iterdir())) == fails


def test_a_log_that_cannot_be_written_is_one_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    logs, warnings = WorkerLogs(RECIPE), []
    logs.folder = tmp_path / "file"
    monkeypatch.setattr("mindrl.cluster.logs.log.warning", lambda *message: warnings.append(message))
    logs.begin(RANK)
    logs.begin(RANK._replace(rank=4))
    assert len(warnings) == 1


def test_a_restart_keeps_the_logs_that_it_names_and_a_new_run_sets_them_aside(tmp_path, tiny, rollouts, monkeypatch):
    def fail(loop):
        with open_log("sglang") as file:
            file.write(b"an attempt\n")
        raise WorkerError("the engine gave an empty sample")

    monkeypatch.setattr(Loop, "run", fail)
    (tmp_path / "logs").mkdir()  # the user's
    for restarts in (1, 0):
        with pytest.raises(RunError) as raised:
            runs.train(tmp_path, runs.replay_settings(tiny(), rollouts), {"run.max_restarts": restarts})
        assert str(raised.value) == f"the engine gave an empty sample; see {tmp_path}/worker_logs"
    found = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("rank_0.sglang.log")}
    assert {name: text.count("an attempt") for name, text in found.items()} == {
        "previous/2/worker_logs/actor/rank_0.sglang.log": 2,
        "worker_logs/actor/rank_0.sglang.log": 1,
    }
    assert (tmp_path / "logs").is_dir()
