"""Ranks write their own shares of a checkpoint while training goes on, and it is finished only when all have."""

import errno
import json
import signal
import threading

import pytest
import torch
import transformers
from safetensors.torch import load_file

import mindrl
from checkpoint_convert import CheckpointError
from checkpoint_convert.formats import hf, run_files
from checkpoint_convert.formats.detect import open_checkpoint
from checkpoint_convert.model_config import read_model_config
from mindrl import RunError, Stopped
from mindrl.checkpoints import saving
from mindrl.checkpoints.files import tensor_files
from mindrl.checkpoints.writing import RankWrites
from mindrl.cli import main
from mindrl.config.loading import load_recipe
from mindrl.errors import WorkerError
from mindrl.planning.checkpoint_size import checkpoint_bytes
from mindrl.rollout.generator import Generator
from mindrl.stages.loop import Loop
from mindrl.training import engine, host_memory
from tests.support import runs
from tests.support.checkpoint_watch import listed, watch_ranks
from tests.support.processes import wait_until
from tests.ut.test_device_paths import used  # noqa: F401

pytestmark = pytest.mark.usefixtures("forked")
EVERY = {"run.save_interval": 1, "run.keep_checkpoints": 9, "actor.optimizer.lr": 1e-2, "cluster.cpu_gemm": "default"}
STATES = ("master", "exp_avg", "exp_avg_sq")


@pytest.fixture
def settings(tiny, rollouts):
    return lambda steps, family="llama": runs.replay_settings(tiny(family), rollouts, steps) | EVERY


def checkpoint(run, step):
    return run / f"checkpoints/step_{step:07d}"


def finished(run):
    return [int(path.parent.name[5:]) for path in sorted(run.glob("checkpoints/*/state.json"))]


def assert_same_state(found, expected):
    for state in STATES:
        runs.assert_bit_equal(runs.tensors(found, state), runs.tensors(expected, state))


@pytest.fixture
def disk(monkeypatch):
    """An event. No rank in this process begins a file until it is set."""
    is_free, usual = threading.Event(), run_files.write_safetensors

    def write(*arguments, **options):
        assert is_free.wait(60), "training waited for the write"
        usual(*arguments, **options)

    monkeypatch.setattr(run_files, "write_safetensors", write)
    yield is_free
    is_free.set()


def after_step(monkeypatch, number, action):
    usual = Loop._step

    def step(loop):
        usual(loop)
        if loop.state.step == number:
            action()

    monkeypatch.setattr(Loop, "_step", step)


@pytest.mark.parametrize(
    "extra",
    [
        {"model.dtype": "bfloat16", "actor.offload": {"parameters": True, "optimizer": True}, "actor.freeze": ["norm"]},
        {"actor.backend": "fsdp2"},
        {"actor.offload": {"parameters": True, "optimizer": True}},
    ],
    ids=["offloaded", "fsdp2", "offloaded in float32"],
)
@pytest.mark.slow_after(2)
def test_a_step_runs_during_the_write_which_holds_the_state_before_it(tmp_path, settings, disk, monkeypatch, extra):
    run = tmp_path / "run"

    def let_it_write():
        assert checkpoint(run, 1).is_dir() and not finished(run)
        disk.set()
        wait_until(lambda: finished(run) == [1], 60)  # while the loop is kept here, as in a long step

    with monkeypatch.context() as patched:
        after_step(patched, 2, let_it_write)
        runs.train(run, settings(2), extra)
    stopped = runs.train(tmp_path / "stopped", settings(1), extra)
    assert_same_state(checkpoint(run, 1), checkpoint(stopped, 1))
    assert json.loads((checkpoint(run, 1) / "state.json").read_text())["roles"]["actor"]["applied_updates"] == 1
    assert_same_state(checkpoint(run, 2), checkpoint(runs.train(stopped, settings(2), extra), 2))


def test_sigterm_waits_for_the_write_and_saves_its_own_step(tmp_path, settings, disk, monkeypatch):
    def stop():
        signal.raise_signal(signal.SIGTERM)
        threading.Timer(0.3, disk.set).start()

    after_step(monkeypatch, 2, stop)
    with pytest.raises(Stopped, match="after step 2"):
        runs.train(tmp_path, settings(4))
    assert finished(tmp_path) == [1, 2]


@pytest.mark.parametrize("error", [RunError, WorkerError])
def test_a_step_that_fails_lets_the_write_before_it_finish(tmp_path, settings, disk, monkeypatch, error):
    def fail():
        threading.Timer(0.2, disk.set).start()
        raise error("the step failed")

    after_step(monkeypatch, 2, fail)
    with pytest.raises(error, match="the step failed"):
        runs.train(tmp_path, settings(4))
    assert finished(tmp_path) == [1]


@pytest.mark.parametrize(("is_stuck", "kept"), [(False, [1]), (True, [])])
def test_after_a_workers_failure_a_write_is_awaited_while_its_files_grow(
    tmp_path, settings, monkeypatch, is_stuck, kept
):
    """One of the three files is written at each of the driver's looks, so one wait of any length is too few."""
    looks, usual_look, usual_write = threading.Semaphore(0), RankWrites.progress, run_files.write_safetensors
    written = threading.Semaphore(0)

    def look(ranks, files):
        if not is_stuck:
            looks.release()
            written.acquire(timeout=2)
        return usual_look(ranks, files)

    def write(*arguments, **options):
        looks.acquire(timeout=3 if is_stuck else 60)
        usual_write(*arguments, **options)
        written.release()

    def fail():
        raise WorkerError("the sampler died")

    monkeypatch.setattr(saving, "_GRACE_SECONDS", 0.3)
    monkeypatch.setattr(RankWrites, "progress", look)
    monkeypatch.setattr(run_files, "write_safetensors", write)
    after_step(monkeypatch, 2, fail)
    with pytest.raises(WorkerError, match="the sampler died"):
        runs.train(tmp_path, settings(4))
    assert finished(tmp_path) == kept


@pytest.mark.parametrize("steps", [2, 4], ids=["the last save", "in the background"])
def test_a_failed_write_is_named_and_leaves_the_last_checkpoint(tmp_path, settings, monkeypatch, capsys, steps):
    run, one, usual = tmp_path / "run", {"run.keep_checkpoints": 1}, run_files.write_safetensors

    def write(path, *arguments, **options):
        usual(path, *arguments, **options)
        if "step_0000002/optimizer/exp_avg_sq" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(run_files, "write_safetensors", write)
        assert main(["train", *runs.as_arguments(run, settings(steps), one)]) == 1
    assert (
        "step 2 was not saved, and the last checkpoint is still step_0000001: actor rank 0: No space left on device: "
        f"'{checkpoint(run, 2)}/optimizer/exp_avg_sq/rank_00000.safetensors'"
    ) in capsys.readouterr().err
    assert list(run.glob("checkpoints/*")) == [checkpoint(run, 1)]
    runs.assert_same_results(runs.train(run, settings(4), one), runs.train(tmp_path / "unbroken", settings(4)))
    assert finished(run) == [4]


@pytest.mark.slow
def test_async_sampling_goes_on_while_a_save_stalls_training(tmp_path, tiny, monkeypatch):
    in_save, drawn_in_save, advance, save = threading.Event(), [], Generator._advance, Loop._save_if_due

    def only_in_a_save(generator):
        if threading.current_thread() is threading.main_thread() or in_save.wait(0.01):
            advance(generator)

    def stalled_save(loop):
        def stall(*arguments):
            drawn_in_save.append(len(loop.generator._running))
            in_save.set()
            wait_until(lambda: not loop.generator._running, 60)
            return start(*arguments)

        start, loop.saver.ranks.start = loop.saver.ranks.start, stall
        save(loop)
        loop.saver.ranks.start = start

    monkeypatch.setattr(Generator, "_advance", only_in_a_save)
    monkeypatch.setattr(Loop, "_save_if_due", stalled_save)
    ahead = {"cluster.devices": 2, "rollout.devices": 1, "rollout.max_staleness": 1, "rollout.max_sequences": 4}
    runs.train(tmp_path, runs.sampling_settings(tiny(), 2), EVERY, ahead)
    assert drawn_in_save[0] > 0 and finished(tmp_path) == [1, 2]


def test_without_memory_for_a_copy_training_waits_and_says_so_once(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(engine, "available_host_memory", lambda: 10**5)
    threads, usual = set(), run_files.write_safetensors

    def write(*arguments, **options):
        threads.add(threading.current_thread())
        usual(*arguments, **options)

    monkeypatch.setattr(run_files, "write_safetensors", write)
    runs.train(tmp_path, settings(3))
    assert threads == {threading.current_thread()} and finished(tmp_path) == [1, 2, 3]
    assert (tmp_path / "train.log").read_text().count("training waits while each checkpoint is written") == 1


def test_a_containers_limit_bounds_the_available_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 300\nfile 5000\nshmem 100\n")
    (tmp_path / "memory.max").write_text("max\n")
    assert host_memory.available_host_memory() > 10**6
    (tmp_path / "memory.max").write_text("1000\n")
    assert host_memory.available_host_memory() == 600


def stored_bytes(path):
    return sum(tensor.nbytes for tensor in load_file(path).values())


BF16 = {"model.dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("family", "devices", "extra", "most_opened"),
    [
        ("deepseek_v3", 4, {**BF16, "actor.parallel": {"tp": 2, "ep": 2}, "actor.freeze": ["router"]}, 7),
        ("llama", 4, {**BF16, "actor.parallel.pp": 2}, 6),
        ("qwen3_moe", 2, {**BF16, "actor.backend": "fsdp2"}, 3),
        ("qwen3_moe", 2, {"actor.optimizer.distributed": False}, 6),
        ("llama", 2, {"actor.lora.rank": 4}, 6),
    ],
    ids=["distributed optimizer", "tied embedding", "fsdp2", "replicated optimizer", "lora"],
)
@pytest.mark.slow_after(1)
def test_all_ranks_write_each_element_once_and_read_what_they_need(
    tmp_path, settings, monkeypatch, family, devices, extra, most_opened
):
    layout = {"cluster.devices": devices, **extra}
    watch_ranks(monkeypatch, tmp_path / "unbroken_files")
    unbroken = runs.train(tmp_path / "unbroken", settings(2, family), layout)
    saved = checkpoint(unbroken, 1)
    by_rank = [sum(map(stored_bytes, saved.rglob(f"rank_{rank:05d}.safetensors"))) for rank in range(devices)]
    recipe = load_recipe(runs.EMPTY_RECIPE, settings(2, family) | layout)
    model = read_model_config(saved)
    assert sum(by_rank) == checkpoint_bytes(
        recipe, dict.fromkeys(recipe.roles(), model), 2 if "model.dtype" in extra else 4
    )
    assert max(by_rank) < 1.25 * sum(by_rank) / devices

    watch_ranks(monkeypatch, files := tmp_path / "resumed_files")
    resumed = runs.train(tmp_path / "resumed", settings(2, family), layout, {"run.resume": saved})
    for path, expected in zip(tensor_files(checkpoint(resumed, 2)), tensor_files(checkpoint(unbroken, 2)), strict=True):
        assert path.read_bytes() == expected.read_bytes()
    opened = [[path for path in listed(files, "opened", rank) if saved in path.parents] for rank in range(devices)]
    assert max(map(len, opened)) <= most_opened
    assert {path for paths in opened for path in paths} == set(tensor_files(saved))


@pytest.mark.slow
def test_one_ranks_failed_write_keeps_the_checkpoint_unfinished(tmp_path, settings, monkeypatch):
    watch_ranks(monkeypatch, tmp_path / "files", full_disk="step_0000002/optimizer/exp_avg_sq/rank_00001")
    with pytest.raises(OSError, match=r"step 2 was not saved.* actor rank 1: No space left"):
        runs.train(tmp_path / "run", settings(4), {"cluster.devices": 2, "run.keep_checkpoints": 1})
    assert list(tmp_path.glob("run/checkpoints/*")) == [checkpoint(tmp_path / "run", 1)]
    assert finished(tmp_path / "run") == [1]


@pytest.mark.slow
def test_offloaded_state_on_an_npu_is_saved_in_the_background_and_resumed(tmp_path, settings, used):  # noqa: F811
    layout = {"cluster.device": "npu", "cluster.devices": 2, "model.dtype": "bfloat16", "actor.freeze": ["router"]}
    layout |= {"actor.offload": {"parameters": True, "gradients": True}, "actor.optimizer.swap_optimizer": True}
    unbroken = runs.train(tmp_path / "unbroken", settings(2, "deepseek_v3"), layout)
    resumed = runs.train(
        tmp_path / "resumed", settings(2, "deepseek_v3"), layout, {"run.resume": checkpoint(unbroken, 1)}
    )
    assert_same_state(checkpoint(resumed, 2), checkpoint(unbroken, 2))


def test_as_a_model_a_checkpoint_has_the_weights_that_the_run_computed_with(tmp_path, settings):
    saved = runs.last_checkpoint(runs.train(tmp_path / "run", settings(1), BF16))
    masters = runs.tensors(saved, "master")
    assert any(not tensor.equal(tensor.bfloat16().float()) for tensor in masters.values())
    rounded = {name: tensor.bfloat16() for name, tensor in masters.items()}
    runs.assert_bit_equal(load_file(tmp_path / "run/hf/model.safetensors"), rounded)
    assert main(["convert", str(saved), str(tmp_path / "wide"), "--tp=2", "--dtype=fp32", "--verify"]) == 0
    widened = {name: tensor.float() for name, tensor in rounded.items()}
    runs.assert_bit_equal(runs.tensors(tmp_path / "wide"), widened)

    still = {"actor.optimizer.lr": 0, "model.dtype": "float32"}
    from_model = runs.train(tmp_path / "from_model", settings(1), still, {"model.path": saved})
    runs.assert_bit_equal(runs.tensors(from_model / "hf"), widened)
    resumed = runs.train(tmp_path / "resumed", settings(2), still, {"run.resume": saved})
    runs.assert_bit_equal(runs.tensors(resumed / "hf"), masters)


def test_a_damaged_index_or_a_missing_file_is_named(tmp_path, settings):
    saved = runs.last_checkpoint(runs.train(tmp_path, settings(1)))
    path, model = saved / "iter_0000001/index.json", read_model_config(saved)
    whole = json.loads(path.read_text())
    name, entry = next(iter(whole["tensors"].items()))
    rows, columns = model.tensor_shapes[name]

    def changed(**fields):
        return {**whole, "tensors": {**whole["tensors"], name: {**entry, **fields}}}

    halves = [[0, [[0, 1], [0, columns]]], [0, [[1, rows], [0, columns]]]]
    for content, message in [
        ({**whole, "version": 3}, "upgrade mindrl"),
        ({"version": 2}, "index.json is damaged"),
        (changed(dtype="load"), "index.json is damaged"),
        (changed(blocks=[[0, [["a", 1]]]]), "index.json is damaged"),
        (changed(blocks=[[0, [[0, rows + 1], [0, columns]]]]), "does not fit the model"),
        (changed(blocks=halves[:1]), "lacks all or part of"),
        (changed(blocks=halves), "rank_00000.safetensors is damaged"),
        (changed(blocks=[[7, [[0, rows], [0, columns]]]]), "rank_00007.safetensors is missing"),
    ]:
        path.write_text(json.dumps(content))
        with pytest.raises(CheckpointError, match=message):
            open_checkpoint(path.parent, model).read(name)
    with pytest.raises(mindrl.InputError, match=r"index\.json is damaged or was edited"):
        runs.train(tmp_path, settings(2))
    path.unlink()
    with pytest.raises(CheckpointError, match=r"cannot read .*index\.json"):
        open_checkpoint(path.parent, model)


@pytest.mark.parametrize("extra", [BF16, {"actor.lora.rank": 4}], ids=["bfloat16", "lora"])
@pytest.mark.slow_after(1)
def test_every_rank_writes_files_of_the_export(tmp_path, settings, monkeypatch, extra):
    watch_ranks(monkeypatch, files := tmp_path / "files")
    both = settings(1), {"cluster.devices": 2}, extra
    with monkeypatch.context() as patched:
        patched.setattr(hf, "_FILE_SIZE", 40_000)
        run = runs.train(tmp_path / "run", *both)
    by_rank = [[path.name for path in listed(files, "exported", rank)] for rank in range(2)]
    assert all(by_rank) and by_rank[0] + by_rank[1] == sorted(path.name for path in run.glob("hf/*.safetensors"))
    found = transformers.AutoModelForCausalLM.from_pretrained(run / "hf", dtype="auto").state_dict()

    (run / "hf").rename(tmp_path / "by_ranks")
    runs.train(run, *both)  # with nothing to train, the driver exports alone
    expected = load_file(run / "hf/model.safetensors")
    assert all(torch.equal(found[name], tensor) for name, tensor in expected.items())
