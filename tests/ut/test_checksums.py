"""A damaged checkpoint is named, and the message says how to go on."""

import errno
import json
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_convert import CheckpointError
from checkpoint_convert.files import stored
from checkpoint_convert.files.checksums import BLOCK_SIZE
from checkpoint_convert.files.safetensors import read_safetensors, write_safetensors
from checkpoint_convert.files.stored import PlannedTensor
from checkpoint_convert.files.streaming import create_streaming
from checkpoint_convert.files.torch_file import read_torch_file, write_torch_file
from checkpoint_convert.source import Piece
from mindrl.checkpoints.files import tensor_files
from mindrl.cli import main
from tests.support import runs

KEEP = {"run.save_interval": 1, "run.keep_checkpoints": 9, "actor.optimizer.lr": 1e-2}


def zero(path, start=None, count=4096):
    before = path.read_bytes()
    start = len(before) // 2 if start is None else start
    after = before[:start] + bytes(len(before[start : start + count])) + before[start + count :]
    assert after != before
    path.write_bytes(after)


def offered(error):
    return shlex.split(error.rpartition("the same command with ")[2])


def written(path, tensors):
    planned = {name: PlannedTensor(tuple(one.shape), one.dtype, one.cpu) for name, one in tensors.items()}
    if path.suffix == ".safetensors":
        write_safetensors(path, planned, with_checksums=True)
        return read_safetensors, load_file
    with create_streaming(path) as file:
        write_torch_file(file, planned, with_checksums=True)
    return read_torch_file, torch.load


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_reader_verifies_the_blocks_that_it_reads_and_no_others(tmp_path, monkeypatch, name):
    path, columns = tmp_path / name, BLOCK_SIZE // 16  # four rows a block
    tensors = {"big": torch.rand(30, columns), "scalar": torch.tensor(2.0).bfloat16(), "empty": torch.zeros(0, 3)}
    read, library = written(path, tensors)
    runs.assert_bit_equal(library(path), tensors)
    zero(path, read(path)["big"].offset + 5 * BLOCK_SIZE + 8, 4)
    tensor, hashed, usual = read(path)["big"], [], stored.block_matches
    monkeypatch.setattr(stored, "block_matches", lambda *arguments: hashed.append(arguments[1]) or usual(*arguments))
    piece = Piece((range(100, 130), range(columns)), tensor.dtype, tensor.load, tensor.verify)
    for rows in (range(11, 20), range(12, 14), range(28, 30)):
        part = piece.read((range(100 + rows.start, 100 + rows.stop), range(7, 9)))
        assert torch.equal(part, tensors["big"][rows.start : rows.stop, 7:9])
    assert hashed == [2, 3, 4, 7]
    with pytest.raises(CheckpointError, match=f"{path} is damaged"):
        piece.read((range(119, 121), range(columns)))


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_no_changed_byte_gives_other_values(tmp_path, name):
    path, tensors = tmp_path / name, {"a": torch.arange(6.0).view(2, 3), "b": torch.ones(2, 2).half()}
    read, _ = written(path, tensors)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            found = read(path)
            for tensor in found.values():
                tensor.verify(tensor.load())
        except CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
            continue
        runs.assert_bit_equal({key: tensor.load().clone() for key, tensor in found.items()}, tensors)
    assert refused > 32


def test_safetensors_files_read_as_their_library_reads_them(tmp_path):
    kinds = (torch.float64, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float16)
    shapes = [(), (0, 2), (3,), (5, 7), (1, 2, 3)]
    tensors = {f"{shape} {kind}": torch.rand(shape).to(kind) for shape in shapes for kind in kinds}
    save_file(tensors, path := tmp_path / "a.safetensors")
    found = read_safetensors(path)
    assert {name: one.dtype for name, one in found.items()} == {name: one.dtype for name, one in tensors.items()}
    assert all(torch.equal(found[name].load().double(), tensor.double()) for name, tensor in tensors.items())
    whole = path.read_bytes()
    for content in (b"", whole[:5], whole[:50], whole[:-1], whole + b"x", b"version https://git-lfs.github.com/spec"):
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=f"{path} is truncated or damaged"):
            read_safetensors(path)
    save_file({"ids": torch.arange(3)}, path)
    with pytest.raises(CheckpointError, match="ids has the type I64"):
        read_safetensors(path)


def test_a_full_disk_names_the_file(tmp_path):
    (path := tmp_path / "a.safetensors").symlink_to("/dev/full")
    with pytest.raises(OSError, match=re.escape(str(path))) as raised:
        written(path, {"a": torch.ones(4)})
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize(
    ("extra", "count"),
    [
        ({"actor.lora.rank": 4}, 3),
        ({"stage": "ray_ppo", "model.dtype": "bfloat16", "critic.optimizer.lr": 1e-2}, 6),
        ({"actor.backend": "fsdp2", "model.dtype": "bfloat16"}, 3),
    ],
    ids=["lora", "ppo", "fsdp2"],
)
@pytest.mark.slow_after(1)
def test_zeroed_bytes_in_any_file_are_named_on_resuming(tmp_path, tiny, rollouts, capsys, extra, count):
    def command(steps):
        return ["train", *runs.as_arguments(tmp_path, runs.replay_settings(tiny(), rollouts, steps), KEEP, extra)]

    assert main(command(2)) == 0
    files = tensor_files(runs.last_checkpoint(tmp_path))
    assert len(files) == count
    for path in (*files, runs.last_checkpoint(tmp_path) / "tokenizer.json"):
        whole = path.read_bytes()
        zero(path)
        assert main(command(3)) == 2
        error = capsys.readouterr().err
        assert f"{path} is " in error and offered(error) == [f"run.resume={tmp_path}/checkpoints/step_0000001"]
        path.write_bytes(whole)


@pytest.mark.slow
def test_a_workers_finding_reaches_the_user(tmp_path, tiny, rollouts, capsys):
    def command(steps):
        settings = runs.replay_settings(tiny(), rollouts, steps) | {"cluster.devices": 2, "actor.parallel.tp": 2}
        return ["train", *runs.as_arguments(tmp_path, settings, KEEP)]

    assert main(command(2)) == 0
    zero(path := runs.last_checkpoint(tmp_path) / "optimizer/exp_avg/rank_00001.safetensors")
    assert main(command(3)) == 2
    error = capsys.readouterr().err
    assert f"{path} is damaged" in error and offered(error) == [f"run.resume={tmp_path}/checkpoints/step_0000001"]


def test_every_other_reader_names_the_file(tmp_path, tiny, capsys):
    settings = runs.sampling_settings(tiny(), 1) | {"data.eval": "builtin:sums-eval", "eval.max_prompts": 1}
    run = runs.train(tmp_path / "run", settings)
    checkpoint = runs.last_checkpoint(run)
    shutil.rmtree(run / "hf")
    for path in (next(checkpoint.glob("iter_*/*.safetensors")), checkpoint / "tokenizer.json"):
        whole = path.read_bytes()
        zero(path)
        for command in (
            ["convert", str(checkpoint), str(tmp_path / "converted")],
            ["train", *runs.as_arguments(tmp_path / "new", settings, {"model.path": checkpoint})],
            ["eval", *runs.as_arguments(tmp_path / "new", settings, {"run.resume": run})],
            ["train", *runs.as_arguments(run, settings)],  # which only exports
        ):
            assert main(command) == 2
            assert f"{path} is damaged" in capsys.readouterr().err
        path.write_bytes(whole)
    assert not (run / "hf").exists() and not (tmp_path / "converted").exists()


def test_the_offered_command_goes_on_from_the_last_good_checkpoint(tmp_path, tiny, rollouts, capsys):
    def command(name, steps):
        return ["train", *runs.as_arguments(tmp_path / name, runs.replay_settings(tiny(), rollouts, steps), KEEP)]

    def checkpoint(step):
        return tmp_path / f"a run/checkpoints/step_{step:07d}"

    def offer(*overrides):
        assert main([*command("a run", 4), *overrides]) == 2
        return offered(capsys.readouterr().err)

    assert main(command("unbroken", 4)) == main(command("a run", 3)) == 0
    state = checkpoint(3) / "state.json"
    fields = json.loads(state.read_text())
    required = ("version", "step", "data_position", "kl_coef", "roles", "recipe")
    lacking = [{key: value for key, value in fields.items() if key != name} for name in required]
    for content in ("", "[]", *map(json.dumps, [*lacking, fields | {"roles": {}}, fields | {"step": "3"}])):
        state.write_text(content)
        assert offer() == [f"run.resume={checkpoint(2)}"]
    zero(tensor_files(checkpoint(2))[-1])
    assert (overrides := offer()) == [f"run.resume={checkpoint(1)}"]
    assert main([*command("a run", 2), *overrides]) == 0

    # The command that made the damaged checkpoint cannot be the way around it.
    tensor_files(checkpoint(2))[0].unlink()
    assert main([*command("a run", 4), *offer(*overrides)]) == 0
    runs.assert_same_results(tmp_path / "a run", tmp_path / "unbroken")
    for step in range(1, 5):
        zero(checkpoint(step) / "state.json", 0)
    assert offer() == ["run.resume=never"]
