"""Real Ray, on loopback."""

import ipaddress
import os
import random
import secrets
import signal
import socket
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from tests.support import device_doubles, runs
from tests.support.processes import Command, wait_until

TWO = {"cluster.devices": 2}
TROUBLED = {
    "algorithm.policy_loss": f"{runs.ROOT}/tests/support/algorithms.py:troubled",
    "algorithm.entropy_coef": 0.01,
}
TALKATIVE = {
    "algorithm.policy_loss": f"{runs.ROOT}/tests/support/algorithms.py:talkative",
    "algorithm.entropy_coef": 0.01,
}


def worker_log(run, rank):
    return (run / f"worker_logs/actor/rank_{rank}.log").read_text()


def assert_has_the_talk_of(rank, log, *secret_names):
    assert all(f"{kind} on rank {rank}" in log for kind in ("Python", "printf", "stderr"))
    assert f"on rank {1 - rank}" not in log
    assert all(f"'{name}': '${{oc.env:{name}}}'" in log for name in secret_names)


def train(folder, name, *settings, **environment):
    return Command.mindrl("train", *runs.as_arguments(name, *settings), folder=folder, **environment)


def addresses(command):
    connections = [connection for process in command.family() for connection in process.net_connections()]
    found = [
        ipaddress.ip_address(end.ip)
        for connection in connections
        for end in (connection.laddr, connection.raddr)
        if end
    ]
    return [getattr(address, "ipv4_mapped", None) or address for address in found]


def test_two_runs_at_once_stay_on_loopback_and_ctrl_c_saves(tmp_path, tiny):
    environment = {"cluster.env": {"MINDRL_TEST_REWARD": 0.5}, "reward.verifiers": [f"{runs.REWARDS}:from_environment"]}
    endless = runs.sampling_settings(tiny(), 10**6), TWO, environment
    with (
        train(tmp_path, "a", *endless, TALKATIVE, HF_TOKEN="hf_of_the_user") as first,
        train(tmp_path, "b", *endless, {"actor.parallel.pp": 2}) as second,
    ):
        for command in (first, second):
            command.wait_for("iteration: 2 /")
        wait_until(lambda: "stderr on rank 1" in worker_log(tmp_path / "a", 1))  # while the run goes on
        for command, number in ((first, signal.SIGINT), (second, signal.SIGTERM)):
            assert len(command.workers()) == 2
            assert (found := addresses(command)) and all(address.is_loopback for address in found)
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if number == signal.SIGINT else os.kill)(command.process.pid, number)
            assert "run again to continue" in command.finish(128 + number)
    for run in (tmp_path / "a", tmp_path / "b"):
        assert runs.read_state(run)["step"] == len(runs.metrics(run)) and runs.metrics(run)[0]["reward/mean"] == 0.5
    for rank in range(2):
        assert_has_the_talk_of(rank, log := worker_log(tmp_path / "a", rank), "HF_TOKEN", "RAY_AUTH_TOKEN")
        assert log.count("printf on") == log.count("Python on")


@pytest.mark.slow
def test_failures_are_named_and_restarts_continue_exactly(tmp_path, tiny, forked):
    order = tmp_path / "trouble"
    settings = (
        runs.sampling_settings(tiny(), 150),
        TWO,
        TROUBLED,
        {"actor.max_tokens_per_micro_batch": 1, "run.save_interval": 1},
    )
    watched = {"run.max_restarts": 2, "cluster.hang_timeout": 6.0, "cluster.env": {"MINDRL_TEST_TROUBLE": str(order)}}

    def cause(trouble):
        steps = command.output.count("iteration:")
        wait_until(lambda: command.output.count("iteration:") > steps + 1)
        order.write_text(trouble)

    with train(tmp_path, "run", *settings, watched, OMP_NUM_THREADS="1") as command:
        cause("slow")  # several micro-batches of 1.5 s: longer than the timeout in all, but not hung
        cause("die")
        command.wait_for("actor rank 1 died during update")
        assert max(row["time/step"] for row in runs.metrics(tmp_path / "run")) > 6
        cause("hang")
        command.wait_for("actor rank 1 hung during update: it is in <lambda> (algorithms.py")
        cause("raise")
        output = command.finish(1)
    pointer = f"; see {tmp_path}/run/worker_logs/actor/rank_1.log"
    assert output.endswith(f"error: actor rank 1 failed during update: ZeroDivisionError: division by zero{pointer}\n")
    _, died, hung, raised = worker_log(tmp_path / "run", 1).split(": rank 1 is process ")
    assert output.count(pointer) == 3 and all("in troubled" in part for part in (died, hung, raised))
    assert "Segmentation fault" in died and "have hung" in hung and "ZeroDivisionError" in raised
    assert "in troubled" in (tmp_path / "run/train.log").read_text()

    found = runs.without_times(runs.metrics(tmp_path / "run"))
    same = {"run.steps": len(found), "cluster.cpu_gemm": runs.read_state(tmp_path / "run")["gemm"]}
    assert found == runs.without_times(runs.metrics(runs.train(tmp_path / "unbroken", *settings, same)))


@contextmanager
def two_nodes(folders, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    launcher = runs.ROOT / "shell_scripts/launch_cluster.sh"
    common = {
        "NNODES": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "NODE_CPUS": "1",
        "OMP_NUM_THREADS": "1",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    own = [{"MINDRL_VENV": sys.prefix, "NODE_TOKEN": f"secret of node {rank}"} for rank in range(2)]
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Command("bash", launcher, *arguments, folder=folder, NODE_RANK=str(rank), **own[rank], **common)
            )
            for rank, folder in enumerate(folders)
        ]


def on_two_nodes(folders, *arguments):
    with two_nodes(folders, *arguments) as nodes:
        wait_until(lambda: any(node.process.poll() is not None for node in nodes))
        nodes.sort(key=lambda node: node.process.poll() is None)  # a failure explains the others
        return "".join(node.finish() for node in nodes)


def rank_files(folder, step):
    return {path.stem for path in folder.glob(f"run/checkpoints/step_{step:07d}/**/*.safetensors")}


@pytest.mark.slow
def test_two_nodes_with_separate_folders_resume_swapped(tmp_path, tiny, forked):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    layout = {
        "actor.parallel.pp": 2,
        "cluster.cpu_gemm": "default",
        "run.save_interval": 1,
        "run.keep_checkpoints": 9,
        **TWO,
    }
    apart = {"cluster.no_shared_storage": True, "cluster.devices_per_node": 1}

    def arguments(steps):
        return runs.as_arguments("run", runs.sampling_settings(tiny(), steps), layout, apart)

    on_two_nodes(folders, "train", *arguments(2))
    held = [rank_files(folder, 1) for folder in folders]
    assert sorted(map(sorted, held)) == [["rank_00000"], ["rank_00001"]]

    # Go back to step 1, which no export has gathered. Each node gets the other's shards, and loses its own.
    (folders[0] / "run/checkpoints/step_0000002/state.json").unlink()
    for index, path in [
        (i, path) for i in (0, 1) for path in folders[i].glob("run/checkpoints/step_0000001/**/rank_*")
    ]:
        (moved := folders[1 - index] / path.relative_to(folders[index])).parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    assert [rank_files(folder, 1) for folder in folders] == held[::-1]
    assert "resuming from" in on_two_nodes(folders, "train", *arguments(4))
    unbroken = runs.train(tmp_path / "unbroken", runs.sampling_settings(tiny(), 4), layout)
    runs.assert_same_results(folders[0] / "run", unbroken)

    on_two_nodes(folders, "gather", *arguments(4))
    runs.assert_bit_equal(
        *(runs.tensors(runs.last_checkpoint(run), "exp_avg") for run in (folders[0] / "run", unbroken))
    )


@pytest.mark.slow
def test_separate_nodes_fetch_each_others_slices_for_another_layout_and_for_a_new_run(
    tmp_path, tiny, forked, monkeypatch
):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    common = {"model.dtype": "bfloat16", "run.save_interval": 1, "run.keep_checkpoints": 9, **TWO}
    apart = {"cluster.no_shared_storage": True, "cluster.devices_per_node": 1}

    def train_both_ways(name, steps, settings):
        parts = runs.sampling_settings(tiny(), steps), common, settings
        on_two_nodes(folders, "train", *runs.as_arguments(name, *parts, apart))
        with monkeypatch.context() as patched:
            patched.chdir(tmp_path)
            runs.assert_same_results(folders[0] / name, runs.train(tmp_path / name, *parts))

    # Each node has half of the master weights. No export gathers those of steps 1 and 2.
    train_both_ways("run", 3, {})
    assert sorted(map(sorted, (rank_files(folder, 1) for folder in folders))) == [["rank_00000"], ["rank_00001"]]
    train_both_ways("resumed", 3, {"run.resume": "run/checkpoints/step_0000001", "actor.parallel.pp": 2})
    train_both_ways("new", 1, {"model.path": "run/checkpoints/step_0000002"})
    fingerprints = [runs.read_state(folder / "new")["model_fingerprints"] for folder in (folders[0], tmp_path)]
    assert fingerprints[0] == fingerprints[1]


@pytest.mark.slow
def test_the_first_node_gets_every_ranks_log_without_either_nodes_secrets(tmp_path, tiny):
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
    apart = {"cluster.no_shared_storage": True, "cluster.devices_per_node": 1, **TWO}
    for steps in (1, 2):
        on_two_nodes(
            folders, "train", *runs.as_arguments("run", runs.sampling_settings(tiny(), steps), TALKATIVE, apart)
        )
    for rank in range(2):
        _, first, resumed = worker_log(folders[0] / "run", rank).split(f": rank {rank} is process ")
        for log in (first, resumed):
            assert_has_the_talk_of(rank, log, "NODE_TOKEN", "RAY_AUTH_TOKEN")


@pytest.mark.slow
def test_npus_are_found_in_whatever_order_ray_names_them(tmp_path):
    visible = {"ASCEND_RT_VISIBLE_DEVICES": "6,7,8,9,10,11", "PYTHONHASHSEED": "1"}
    path = f"{device_doubles.install_as_plugins(tmp_path)}:{runs.ROOT}"
    script = "from tests.support.ray_scripts import print_visible_npus; print_visible_npus(6)"
    with Command(sys.executable, "-c", script, folder=tmp_path, PYTHONPATH=path, **visible) as command:
        from_ray, for_workers, count = command.finish().splitlines()[-3:]
    assert from_ray != for_workers == visible["ASCEND_RT_VISIBLE_DEVICES"] and count == "6"


@pytest.mark.slow
def test_twenty_kills_never_lose_the_last_checkpoint(tmp_path, tiny, monkeypatch):
    monkeypatch.setenv("MINDRL_TEST_HOLDS", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(runs.ROOT))  # the file of the loss imports the tests' support
    slow_disk = f"{runs.ROOT}/tests/support/checkpoint_watch.py:loss_on_a_slow_disk"
    settings = (
        runs.sampling_settings(tiny("qwen3_moe"), 150),
        TWO,
        {"actor.parallel.ep": 2, "cluster.cpu_gemm": "default"},
        {"algorithm.policy_loss": slow_disk, "algorithm.entropy_coef": 0.01},
    )
    saving = {"run.save_interval": 1, "run.keep_checkpoints": 1}
    run, chance, saved = tmp_path / "run", random.Random(0), 0

    def finished_step():
        return max((int(path.parent.name[5:]) for path in run.glob("checkpoints/*/state.json")), default=0)

    def training_has_overtaken_a_write():
        step = finished_step() + 1
        is_writing = any(run.glob(f"checkpoints/step_{step:07d}/**/*.incoming-write"))
        return is_writing and (run / "metrics.jsonl").read_text().count("\n") > step

    for kill in range(20):
        rank = chance.randrange(2)
        hold = tmp_path / f"hold_{rank}"
        with train(tmp_path, "run", *settings, saving) as command:
            command.wait_for(f"iteration: {saved + 3} /")
            worker_id = int(worker_log(run, rank).rpartition(" is process ")[2].split()[0])
            (worker,) = [process for process in command.workers() if process.pid == worker_id]
            victim = worker if kill % 2 else psutil.Process(command.process.pid)
            time.sleep(chance.uniform(0, 0.4))
            is_in_a_write = kill % 4 < 2
            if is_in_a_write:
                hold.touch()  # this rank's write stalls, and the other's ends
                wait_until(training_has_overtaken_a_write)
            finished = finished_step()
            victim.kill()
            command.finish(1 if kill % 2 else -signal.SIGKILL)
        step = runs.read_state(run)["step"]
        assert step >= finished > saved and step >= len(runs.metrics(run)) - 2
        if is_in_a_write:
            assert training_has_overtaken_a_write()  # still, so the kill fell in it
            hold.unlink()
        saved = step
    for name in ("run", "unbroken"):
        with train(tmp_path, name, *settings) as command:
            command.finish()
    runs.assert_same_results(run, tmp_path / "unbroken")
