"""Bad sources, layouts and destinations: a message with the cause, and nothing lost or half written."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from checkpoint_convert import conversion
from checkpoint_convert.cli import main
from checkpoint_convert.source import Source
from tests.support import tiny_models


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def source(tmp_path, tiny):
    return shutil.copytree(tiny("qwen3_moe"), tmp_path / "source")


@pytest.fixture
def refused(tmp_path, capsys):
    def check(message, source, *options, code=2, destination="result"):
        before, entries = contents(tmp_path), set(tmp_path.iterdir())
        capsys.readouterr()
        assert main([str(source), str(tmp_path / destination), *options]) == code
        error = capsys.readouterr().err
        assert message in error and error.count("\n") == 1
        assert contents(tmp_path) == before and set(tmp_path.iterdir()) == entries

    return check


def converted(source, *options):
    folder = source.with_name("mcore")
    assert main([str(source), str(folder), *options]) == 0
    return folder


@pytest.mark.parametrize(
    ("options", "pattern"),
    [(None, "model-00002*"), (["--tp=2", "--pp=2"], "*/mp_rank_01_001/*.pt"), (["--format=torch_dist"], "*/*.distcp")],
)
def test_a_truncated_or_missing_shard(tmp_path, source, refused, options, pattern):
    if options is None:
        tiny_models.build("qwen3_moe").save_pretrained(folder := tmp_path / "sharded", max_shard_size="50KB")
    else:
        folder = converted(source, *options)
    shard = next(folder.glob(pattern))
    os.truncate(shard, shard.stat().st_size - 100)
    refused(f"{shard} is truncated or damaged", folder)
    shard.unlink()
    refused(f"{shard} is missing", folder)


@pytest.mark.parametrize("name", ["mp_rank_01_001_001", "mp_rank_00_000_000"])
def test_a_missing_rank_folder(source, refused, name):
    folder = converted(source, "--tp=2", "--pp=2", "--ep=2", "--etp=2")
    shutil.rmtree(folder / "iter_0000001" / name)
    refused(f"{name} is missing", folder)


def test_missing_unexpected_and_misshapen_tensors(tmp_path, source, refused):
    path, name = source / "model.safetensors", "model.layers.1.mlp.experts.2.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file({key: tensor for key, tensor in tensors.items() if key != name}, path)
    refused(f"lacks all or part of {name}", source)
    save_file(tensors | {name: torch.zeros(3, 3)}, path)
    refused(f"{name} has the shape (3, 3), but config.json implies (24, 40)", source)
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, path)
    refused("is FP8, but has no block scales", source)
    save_file(tensors | {"v_head.weight": torch.zeros(1)}, path)
    refused("no place for: v_head.weight", source)
    assert main([str(source), str(tmp_path / "result"), "--drop=v_head.*"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tp=3"], "tp=3 does not divide the attention heads (4)"),
        (["--ep=3"], "ep=3 does not divide the experts (4)"),
        (["--etp=2"], "etp=2 does not divide tp (1)"),
        (["--pp=5"], "5 stages"),
        (["--vpp=2"], "needs pp of 2"),
        (["--pp=2", "--layers=1,2"], "add up to 4"),
        (["--pp=2", "--layers=1,1,2"], "lists 3 stages"),
        (["--tp=0"], "--tp must be 1 or more"),
        (["--orm"], "no scalar head"),
        (["--lora-r", "8"], "LoRA checkpoints are not supported"),
    ],
)
def test_flags_that_do_not_fit(source, refused, options, message):
    refused(message, source, *options)


def test_a_destination_is_replaced_only_when_asked(tmp_path, source, refused):
    folder = converted(source, "--tp=2")
    refused("already exists", source, destination="mcore")
    refused("is or holds the input", source, "--overwrite", destination="source")
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/cat.png").touch()
    refused("is not a checkpoint", source, "--overwrite", destination="photos")
    assert main([str(source), str(folder), "--overwrite"]) == 0
    assert [path.name for path in folder.glob("*/mp_rank_*")] == ["mp_rank_00"]


def full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("accident", "message"),
    [(full_disk, "No space left"), (lambda: signal.raise_signal(signal.SIGTERM), "interrupted")],
)
def test_an_accident_half_way_leaves_the_old_destination(source, refused, monkeypatch, accident, message):
    converted(source)
    calls, make = iter(range(10**6)), conversion._Planner._make
    monkeypatch.setattr(conversion._Planner, "_make", lambda *args: accident() if next(calls) == 30 else make(*args))
    refused(message, source, "--tp=2", "--overwrite", code=1, destination="mcore")


def test_too_little_space_is_seen_beforehand(source, refused, monkeypatch):
    usage = shutil.disk_usage(source)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    refused("1,000 are free", source, code=1)


def test_verify_finds_a_wrong_tensor(source, refused, monkeypatch):
    fill = Source.fill
    monkeypatch.setattr(Source, "fill", lambda self, out, shard: fill(self, out, shard) or out[-1].add_(1e-6))
    refused("differs between the source and the result", source, "--verify", code=1)


def test_verify_finds_a_mistake_that_cancels_in_a_round_trip(tmp_path, tiny, monkeypatch, capsys):
    from checkpoint_convert import weights
    from mindrl import cli

    usual = weights.gated_mlp
    monkeypatch.setattr(
        weights, "gated_mlp", lambda *args: usual(*args, hf_names=("up_proj", "gate_proj", "down_proj"))
    )
    assert cli.main(["convert", str(tiny()), str(tmp_path / "result"), "--verify"]) == 1
    output = capsys.readouterr()
    assert "bit-equal" in output.out and "logits differ" in output.err and not (tmp_path / "result").exists()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(tmp_path, source):
    import pickle

    marker = tmp_path / "ran"
    path = next(converted(source).glob("*/*/model_optim_rng.pt"))
    torch.save(torch.load(path, weights_only=False) | {"args": Payload(marker)}, path)
    assert main([str(tmp_path / "mcore"), str(tmp_path / "a"), "--format=torch_dist"]) == 0
    (tmp_path / "a/iter_0000001/.metadata").write_bytes(pickle.dumps(Payload(marker)))
    assert main([str(tmp_path / "a"), str(tmp_path / "b")]) == 2
    torch.save(load_file(source / "model.safetensors") | {"x": Payload(marker)}, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    assert main([str(source), str(tmp_path / "c")]) == 0
    assert not marker.exists()


def test_a_newer_format_is_refused(source, refused):
    folder = converted(source)
    (folder / "mindrl_format.json").write_text(json.dumps({"version": 3}))
    refused("upgrade mindrl", folder)


def test_the_converter_stands_alone(tmp_path, source):
    command = [sys.executable, "-X", "importtime", "-m", "checkpoint_convert", source, tmp_path / "result", "--ep=2"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not {line.split()[-1].split(".")[0] for line in imported.splitlines()} & {
        "mindrl",
        "patches",
        "megatron",
        "ray",
    }
    assert (tmp_path / "result/iter_0000001/mp_rank_00_001").exists()
