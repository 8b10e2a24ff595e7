"""Training, resuming, exporting and converting replace and delete only what mindrl wrote."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mindrl
from checkpoint_convert import conversion
from mindrl.checkpoints.inventory import complete_checkpoints
from mindrl.cli import main
from tests.support import other_models, runs

EVERY_STEP = {"run.save_interval": 1, "run.save_rollouts": True, "actor.optimizer.lr": 1e-2}
FOLDERS = [".", "hf", "adapter", "checkpoints", "rollouts", "evaluations", "report", "worker_logs", "previous", "eval"]
# mindrl needs none of these names, though many look like its own.
FREE_NAMES = [
    *("README.md", "model.gguf", "notes/a.txt", ".hidden", "step_2_keep/state.json", "step_best/config.json"),
    *("step_0000002.bak", "step_0000001.tar", "step_3.jsonl", "metrics.jsonl.bak", "recipe.yaml~", "résumé 1.txt"),
    *(".hf.partial-mine/new/a.txt", "tokenizer.bak", "model.safetensors.old", "score.py", "iter_0000001/a.txt"),
]
# It may need these, and then moves the user's file aside.
TAKEN_NAMES = [
    *("hf/config.json", "hf/model.safetensors", "hf/model.safetensors.index.json", "hf/tokenizer.json", "train.log"),
    *("rollouts/step_0000003.jsonl", "checkpoints/step_0000003/config.json", "checkpoints/step_0000004", "recipe.yaml"),
    *("samples.jsonl", "adapter/adapter_config.json", "evaluations/step_0000002.jsonl"),
]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_exports_its_last_checkpoint(run):
    runs.assert_bit_equal(runs.tensors(run / "hf"), runs.tensors(complete_checkpoints(run)[-1]))


@pytest.fixture
def train(tiny, rollouts):
    return lambda run, steps, *more: runs.train(run, runs.replay_settings(tiny(), rollouts, steps), EVERY_STEP, *more)


class User:
    """Puts files, folders, links and copies in a run's folder, and remembers them."""

    def __init__(self, run, seed):
        self.run, self.random = run, random.Random(seed)
        self.in_place, self.somewhere, self.links, self.empty_folders = {}, [], {}, []

    def write(self, path):
        if os.path.lexists(path) or any(parent.is_file() or parent.is_symlink() for parent in path.parents):
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content := self.random.randbytes(24))
        return content

    def put_files(self, number):
        choose, checkpoints = self.random.choice, complete_checkpoints(self.run)
        for _ in range(6):
            path = choose([*(self.run / name for name in FOLDERS), *checkpoints]) / choose(FREE_NAMES)
            if content := self.write(path):
                self.in_place[path] = content
        if content := self.write(self.run / choose(TAKEN_NAMES)):
            self.somewhere.append(content)
        folder = self.run / choose(FOLDERS)
        (folder / f"empty{number}").mkdir(parents=True)
        self.empty_folders.append(folder / f"empty{number}")
        self.links[folder / f"link{number}"] = choose([*checkpoints, self.run / "hf", Path("nowhere")])
        (folder / f"link{number}").symlink_to(self.links[folder / f"link{number}"])
        if checkpoints:
            name = choose([f"step_{number}_copy", f"step_00000{10 + number}", f"step_0000001.{number}"])
            copy = shutil.copytree(choose(checkpoints), self.run / "checkpoints" / name)
            self.in_place |= {copy / name: content for name, content in contents(copy).items()}

    def delete(self, folder):
        shutil.rmtree(folder)
        self.in_place = {path: content for path, content in self.in_place.items() if folder not in path.parents}

    def expect_steps_to_be_saved_again(self):
        """A folder that has the name of a new checkpoint is renamed, with the user's files in it."""
        for path in list(self.in_place):
            if any(parent.match("checkpoints/step_000000?") for parent in path.parents):
                self.somewhere.append(self.in_place.pop(path))

    def assert_nothing_is_lost(self):
        assert {path: path.read_bytes() for path in self.in_place} == self.in_place
        assert {path: path.readlink() for path in self.links} == self.links
        assert all(folder.is_dir() for folder in self.empty_folders)
        assert set(self.somewhere) <= set(contents(self.run).values())


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("seed", range(40))
def test_whatever_a_user_puts_in_a_runs_folder_stays(tmp_path, train, seed):
    user, steps = User(tmp_path / "run", seed), 2
    choose, settings = user.random.choice, {"run.keep_checkpoints": 2}
    for number in range(5):
        user.put_files(number)
        checkpoints, start = complete_checkpoints(user.run), {}
        action = choose(["go on", "run again", "start afresh", "go back", "delete the last"]) if number else None
        if action == "go on":
            steps = min(steps + 1, 4)
        elif action == "start afresh":
            steps, start = choose([2, 3]), {"run.resume": "never"}
        elif action == "go back":
            start = {"run.resume": f"{checkpoints[0]}{'/' * number}"}  # the same spelling would mean "go on"
        elif action == "delete the last" and len(checkpoints) > 1:
            user.delete(checkpoints[-1])
        if action in ("start afresh", "go back", "delete the last"):
            user.expect_steps_to_be_saved_again()
        # At another rate each time, so that an export that is left over would differ.
        train(user.run, steps, settings, start, {"actor.optimizer.lr": 0.01 * (number + 1)})
        user.assert_nothing_is_lost()
        assert complete_checkpoints(user.run)[-1].name == f"step_{steps:07d}"
        assert_exports_its_last_checkpoint(user.run)
        assert [row["step"] for row in runs.metrics(user.run)] == list(range(1, steps + 1))


def test_the_last_step_trained_again_is_exported_again(tmp_path, train):
    run = train(tmp_path / "run", 2)
    before = runs.tensors(run / "hf")
    shutil.rmtree(run / "checkpoints/step_0000002")
    train(run, 2, {"actor.optimizer.lr": 0.5})
    assert_exports_its_last_checkpoint(run)
    runs.assert_bit_equal(runs.tensors(run / "previous/1/hf"), before)
    assert not any(tensor.equal(before[name]) for name, tensor in runs.tensors(run / "hf").items())


def test_another_runs_finished_checkpoint_does_not_overwrite_this_runs_model(tmp_path, train):
    run, other = train(tmp_path / "run", 2), train(tmp_path / "other", 2, {"actor.optimizer.lr": 0.5})
    own, untouched = runs.tensors(run / "hf"), contents(other)
    train(run, 2, {"run.resume": other})
    runs.assert_bit_equal(runs.tensors(run / "hf"), runs.tensors(other / "hf"))
    runs.assert_bit_equal(runs.tensors(run / "previous/1/hf"), own)
    assert contents(other) == untouched


def test_a_model_of_the_users_in_hf_is_moved_in_one_piece(tmp_path, tiny, train):
    theirs = shutil.copytree(tiny("qwen3"), tmp_path / "run/hf")
    (theirs / "README.md").write_text("mine")
    before = contents(theirs)
    assert_exports_its_last_checkpoint(train(tmp_path / "run", 1))
    assert contents(tmp_path / "run/previous/1/hf") == before


def test_a_recipe_with_the_users_comments_stays(tmp_path, train):
    recipe = train(tmp_path / "run", 1) / "recipe.yaml"
    recipe.write_text(edited := f"# why this rate\n{recipe.read_text()}")
    run = mindrl.train(recipe, **{"run.steps": 2})
    assert recipe.read_text() == edited and "steps: 2" in (run / "recipe.resolved.yaml").read_text()


def test_a_run_does_not_move_its_own_input_away(tmp_path, train):
    run = train(tmp_path / "run", 1, {"actor.lora.rank": 2})
    before = contents(run)
    for key, path in (("actor.lora.path", run / "adapter"), ("model.path", run / "hf")):
        with pytest.raises(mindrl.InputError, match=f"{key}: .* is inside the run's own folder"):
            train(run, 1, {key: path, "run.resume": "never"})
        assert contents(run) == before


def test_overwrite_replaces_only_what_convert_wrote(tmp_path, tiny, capsys):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("config.json", "train.py"):
        (project / name).write_text("{}")
    downloaded = shutil.copytree(tiny(), tmp_path / "downloaded")
    for folder in (project, downloaded):
        before = contents(folder)
        assert main(["convert", str(tiny("qwen3")), str(folder), "--overwrite"]) == 2
        assert "not a checkpoint that mindrl converted" in capsys.readouterr().err and contents(folder) == before

    result = tmp_path / "result"
    assert main(["convert", str(tiny("qwen3")), str(result), "--tp=2"]) == 0
    mine = [result / "README.md", result / "iter_0000001/mp_rank_01/notes.txt"]
    for path in mine:
        path.write_text("mine")
    assert main(["convert", str(tiny()), str(result), "--to=hf", "--overwrite"]) == 0
    assert [path.read_text() for path in mine] == ["mine", "mine"] and not list(result.rglob("*.pt"))
    runs.assert_bit_equal(runs.tensors(result), runs.tensors(tiny()))


def test_what_a_killed_export_left_is_removed(tmp_path, train):
    run = train(tmp_path / "run", 1)
    killed = (
        "import os, sys; from pathlib import Path; from checkpoint_convert.destination import whole_or_nothing\n"
        "with whole_or_nothing(Path(sys.argv[1]), None) as new:\n"
        "    (new / 'model.safetensors').touch(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", killed, run / "hf"], cwd=runs.ROOT).returncode == -signal.SIGKILL
    assert len(list(run.glob(".hf.partial-*"))) == 1
    assert_exports_its_last_checkpoint(train(run, 1))
    assert not list(run.glob(".hf.partial-*"))


def test_a_full_disk_in_an_export_is_named_and_the_next_run_finishes_it(tmp_path, train, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run = train(tmp_path / "run", 1)
    before = contents(run / "hf")
    with monkeypatch.context() as patched, pytest.raises(OSError, match=f"No space left on device: '{run}/"):
        patched.setattr(conversion._Planner, "_make", full)
        train(run, 2)
    assert contents(run / "hf") == before and not list(run.glob(".hf.partial-*"))
    assert_exports_its_last_checkpoint(train(run, 2))


def test_convert_exports_a_model_that_only_fsdp2_trains(tmp_path, rollouts, capsys):
    model = other_models.save(tmp_path / "model", "gemma2")
    run = runs.train(tmp_path / "run", runs.replay_settings(model, rollouts), EVERY_STEP, {"actor.backend": "fsdp2"})
    checkpoint = str(runs.last_checkpoint(run))
    assert main(["convert", checkpoint, str(tmp_path / "hf"), "--to=hf", "--verify"]) == 0
    found, exported, original = (other_models.load(path).state_dict() for path in (tmp_path / "hf", run / "hf", model))
    runs.assert_bit_equal(found, exported)
    assert not found["model.norm.weight"].equal(original["model.norm.weight"])
    assert main(["convert", checkpoint, str(tmp_path / "mcore"), "--to=mcore"]) == 2
    assert "only --to hf is possible" in capsys.readouterr().err


def test_a_lora_checkpoint_is_not_taken_for_a_model(tmp_path, train, capsys):
    checkpoint = runs.last_checkpoint(train(tmp_path / "run", 1, {"actor.lora.rank": 2}))
    assert main(["convert", str(checkpoint), str(tmp_path / "hf")]) == 2
    assert "holds LoRA adapters, not a whole model" in capsys.readouterr().err
    with pytest.raises(mindrl.InputError, match=r"give it as run\.resume"):
        train(tmp_path / "next", 1, {"model.path": checkpoint})
