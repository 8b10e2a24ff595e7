"""Signals as `timeout`, a terminal and Slurm send them."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from mindrl.errors import RunError, WorkerError
from mindrl.stages import stopping
from tests.support import runs
from tests.support.processes import Command, wait_until
from tests.ut.test_ray import two_nodes

SLOW_STEP = """
import time
from pathlib import Path

def loss(tokens, config):
    if not (mark := Path(__file__).with_name("in_step")).exists():
        mark.touch()
        time.sleep(8)
    return -tokens.advantages * tokens.log_ratio.exp()
"""


def test_a_signal_sent_twice_at_once_is_one_request_and_a_later_ctrl_c_stops(monkeypatch):
    monkeypatch.setattr(stopping, "SAME_SIGNAL_SECONDS", 1e6)
    with stopping.stop_requests() as received:
        for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM, signal.SIGTERM):
            signal.raise_signal(number)
        assert received == [signal.SIGINT, signal.SIGTERM]
        monkeypatch.setattr(stopping, "SAME_SIGNAL_SECONDS", -1)
        signal.raise_signal(signal.SIGTERM)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_run_that_was_told_to_stop_does_not_restart():
    with pytest.raises(RunError, match=r"could not be saved: rank 1 died") as caught, stopping.stop_requests():
        signal.raise_signal(signal.SIGTERM)
        raise WorkerError("rank 1 died")
    assert not isinstance(caught.value, WorkerError)


def as_timeout_does(command, number):
    os.kill(command.process.pid, number)
    os.killpg(command.process.pid, number)


def as_slurm_does(command, number):
    for process in command.family():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def long_steps(folder, model):
    (folder / "slow.py").write_text(SLOW_STEP)
    slow = {"cluster.devices": 2, "algorithm.policy_loss": f"{folder}/slow.py:loss", "algorithm.entropy_coef": 0.01}
    return "train", *runs.as_arguments("run", runs.sampling_settings(model, 10**6), slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "number"),
    [(as_timeout_does, signal.SIGTERM), (as_timeout_does, signal.SIGINT), (as_slurm_does, signal.SIGTERM)],
)
def test_a_signal_to_many_processes_in_a_long_step_saves(tmp_path, tiny, send, number):
    with Command.mindrl(*long_steps(tmp_path, tiny()), folder=tmp_path) as command:
        wait_until(lambda: (tmp_path / "in_step").exists() or command.process.poll() is not None, 400)
        assert len(command.workers()) == 2, command.output
        send(command, number)
        assert "stopped after step 1" in command.finish(128 + number)
    assert runs.read_state(tmp_path / "run")["step"] == 1


@pytest.mark.slow
def test_ray_ends_when_a_signalled_driver_is_killed(tmp_path, tiny):
    with Command.mindrl(*long_steps(tmp_path, tiny()), folder=tmp_path) as command:
        wait_until(lambda: (tmp_path / "in_step").exists() or command.process.poll() is not None, 400)
        as_slurm_does(command, signal.SIGTERM)
        command.process.kill()
        command.finish(-signal.SIGKILL)


@pytest.mark.slow
def test_sigterm_to_every_process_of_two_nodes_saves(tmp_path, tiny):
    with two_nodes([tmp_path, tmp_path], *long_steps(tmp_path, tiny())) as (first, second):
        wait_until(lambda: (tmp_path / "in_step").exists() or first.process.poll() is not None, 400)
        for node in (first, second):
            as_slurm_does(node, signal.SIGTERM)
        assert "stopped after step 1" in first.finish(143)
        second.finish(0)
    assert runs.read_state(tmp_path / "run")["step"] == 1
