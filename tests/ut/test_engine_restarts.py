"""A replica of vLLM or SGLang that dies is started again, while the run goes on. Real processes are killed."""

import re
import secrets
import socket
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from mindrl import RunError
from tests.support import runs, sglang_double, vllm_double
from tests.support.deaths import plan_deaths
from tests.support.processes import Command, wait_until
from tests.support.wheels import wheel_path

SMALL = {"rollout.max_sequences": 12, "rollout.max_new_tokens": 12, "run.save_rollouts": True}
SMALL |= {"cluster.cpu_gemm": "default"}
VLLM = {"rollout.engine": "vllm", **SMALL}
AGAIN = "starting that replica again"


def drawn(run):
    rows = [row for path in sorted(run.glob("rollouts/*")) for row in runs.read_jsonl(path)]
    return [(row["step"], row["group"], row["response_ids"], row["weight_versions"]) for row in rows]


def assert_went_on(run, restarts):
    log = (run / "train.log").read_text()
    assert "restarting from" not in log and log.count("from the start") == 1
    assert f"({restarts - 1} more restarts allowed)" in log and "(0 more restarts allowed)" in log
    assert all(1 <= row["token_mult_prob_error"] < 1.0001 for row in runs.metrics(run))


def test_dead_workers_are_replaced_and_the_same_samples_are_drawn_again(tiny, tmp_path, monkeypatch):
    """A sample's seed is its own, and the double computes each alone. So a run with no death is the answer."""
    common = runs.sampling_settings(tiny(num_hidden_layers=1), 5), VLLM
    with vllm_double.installed():
        unbroken = runs.train(tmp_path / "unbroken", *common)
        plan = {(2, "sampling"): [0], (3, "update"): [1], (4, "probe"): [0], (5, "sampling"): [0, 1]}
        seen = plan_deaths(monkeypatch, plan)
        pool = {"cluster.devices": 3, "rollout.devices": 2, "run.max_restarts": 4}
        run = runs.train(tmp_path / "run", *common, pool)
    assert drawn(run) == drawn(unbroken)
    assert_went_on(run, restarts=4)
    assert seen[3][0] != seen[2][0] and seen[3][1] == seen[2][1]  # the other replica was left alone
    assert ["rollout/probe_error" in row for row in runs.metrics(run)] == [True, False, True, True, True]


@pytest.mark.slow
def test_replicas_that_share_experts_start_again_together_in_an_async_run(tiny, tmp_path, monkeypatch):
    seen = plan_deaths(monkeypatch, {(1, "sampling"): [1], (3, "update"): [2]})
    pool = {"cluster.devices": 5, "rollout.devices": 4, "rollout.parallel.ep": 2, "run.max_restarts": 2}
    ahead = {"rollout.max_staleness": 1, "rollout.partial": True}
    with vllm_double.installed():
        run = runs.train(tmp_path, runs.sampling_settings(tiny("qwen3_moe", num_hidden_layers=1), 4), VLLM, pool, ahead)
    changed = [[before != after for before, after in zip(seen[n], seen[n + 1], strict=True)] for n in (1, 2, 3)]
    assert changed == [[True, True, False, False], [False] * 4, [False, False, True, True]]
    assert [(step, group) for step, group, _, _ in drawn(run)] == [(1 + n // 12, n // 4) for n in range(48)]
    assert (run / "train.log").read_text().count(AGAIN) == 2


@pytest.mark.slow
def test_a_replacement_gets_the_present_weights_between_two_syncs(tiny, tmp_path, monkeypatch):
    plan_deaths(monkeypatch, {(1, "update"): [0]})
    pool = {"cluster.devices": 3, "rollout.devices": 2, "rollout.sync.interval": 3, "run.max_restarts": 1}
    with vllm_double.installed():
        run = runs.train(tmp_path, runs.sampling_settings(tiny(num_hidden_layers=1), 3), VLLM, pool)
    assert {(step, *set(versions)) for step, _, _, versions in drawn(run)} == {(1, 0), (2, 1), (3, 1)}
    assert runs.metrics(run)[1]["token_mult_prob_error"] < 1.0001 < runs.metrics(run)[2]["token_mult_prob_error"]


@pytest.mark.slow
def test_replicas_and_the_run_share_max_restarts(tiny, tmp_path, monkeypatch):
    plan_deaths(monkeypatch, {(1, "sampling"): [0], (2, "sampling"): [0]})
    pool = {"cluster.devices": 2, "rollout.devices": 1, "run.max_restarts": 1}
    with vllm_double.installed(), pytest.raises(RunError, match="rank 0: died"):
        runs.train(tmp_path, runs.sampling_settings(tiny(num_hidden_layers=1), 3), VLLM, pool)
    log = (tmp_path / "train.log").read_text()
    assert log.count(AGAIN) == 1 and "restarting from" not in log and len(runs.metrics(tmp_path)) == 1


@pytest.mark.slow
def test_a_colocated_vllm_takes_the_actor_with_it_so_the_run_restarts(tiny, tmp_path, monkeypatch, capsys):
    plan_deaths(monkeypatch, {(2, "sampling"): [1]})
    colocated = {"cluster.devices": 2, "run.max_restarts": 1, "run.save_interval": 1}
    with vllm_double.installed():
        run = runs.train(tmp_path, runs.sampling_settings(tiny(num_hidden_layers=1), 2), VLLM, colocated)
    said = capsys.readouterr().err
    assert "restarting from the last checkpoint" in said and AGAIN not in said and len(runs.metrics(run)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [
        {"cluster.devices": 1},
        {"cluster.devices": 2, "rollout.parallel.tp": 2, "actor.lora.rank": 2, "rollout.sync.merge_lora": False},
        {"cluster.devices": 2},
        {"cluster.devices": 2, "rollout.devices": 1},
    ],
)
def test_a_dead_sglang_server_is_launched_again(tiny, tmp_path, monkeypatch, forked, placement):
    python = sglang_double.install_in_environment(tmp_path / "sglang", wheel_path("sglang", "0.5.23"))
    seen = plan_deaths(monkeypatch, {(1, "sampling"): [0], (2, "update"): [0]}, kind="server")
    engine = {"rollout.engine": "sglang", "rollout.python": str(python), "run.max_restarts": 2, **SMALL}
    run = runs.train(tmp_path / "run", runs.sampling_settings(tiny(num_hidden_layers=1), 3), engine, placement)
    assert_went_on(run, restarts=2)
    assert len(drawn(run)) == 36 and len({servers[0] for servers in seen.values()}) == 3
    assert len({tuple(servers[1:]) for servers in seen.values()}) == 1


def on_ray(script, tmp_path, *arguments):
    call = f"from tests.support.ray_scripts import {script}; import sys; {script}(*sys.argv[1:])"
    with Command(sys.executable, "-c", call, *arguments, folder=tmp_path, PYTHONPATH=str(runs.ROOT)) as command:
        return command.finish()


@pytest.mark.slow
def test_on_ray_routes_stay_off_the_driver_and_outlive_the_worker_that_drew_them(tiny, tmp_path):
    output = on_ray("train_on_stored_routes", tmp_path, tiny("qwen3_moe", num_hidden_layers=2))
    assert "sampler rank 1 died during" in output and output.count(AGAIN) == 2
    assert_went_on(tmp_path / "run", restarts=2)
    log = (tmp_path / "run/worker_logs/sampler/rank_1.log").read_text()
    assert log.count(": rank 1 is process ") == 2


@pytest.mark.slow
def test_on_ray_a_replica_that_hangs_is_named_though_the_other_works(tiny, tmp_path):
    output = on_ray("train_with_a_stopped_replica", tmp_path, tiny(num_hidden_layers=1))
    assert re.search(r"sampler rank 1 hung during \w+: it does not answer", output)


# A verifier that holds step 1 up, so that a death cannot fall in a weight sync, which would restart the run.
GATE = """
import pathlib, time

def gate(response):
    folder = pathlib.Path(__file__).parent
    (folder / "waiting").touch()
    while not (folder / "open").exists():
        time.sleep(0.1)
    return len(response)
"""


def has_a_raylet(node):
    with suppress(psutil.NoSuchProcess):
        return any(process.name() == "raylet" and process.children() for process in node.family())


@pytest.mark.slow
def test_the_replica_of_a_lost_node_starts_again_on_a_spare_one(tiny, tmp_path):
    """Four Ray nodes on loopback: the driver's, which has no room for a worker, the actor's, the sampler's, a spare."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    variables = {"NNODES": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "MINDRL_VENV": sys.prefix}
    variables |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "OMP_NUM_THREADS": "1"}
    (tmp_path / "gate.py").write_text(GATE)
    pool = {"cluster.devices": 2, "rollout.devices": 1, "run.max_restarts": 1}
    pool |= {"reward.verifiers": [f"{tmp_path}/gate.py:gate"], "reward.timeout": 300}
    arguments = runs.as_arguments("run", runs.sampling_settings(tiny(num_hidden_layers=1), 3), VLLM, pool)
    launch = "bash", runs.ROOT / "shell_scripts/launch_cluster.sh", "train", *arguments
    with vllm_double.installed(), ExitStack() as stack:
        nodes = []
        for rank in range(4):
            own = {"NODE_RANK": str(rank), "NODE_CPUS": str(min(rank, 1))}
            nodes.append(stack.enter_context(Command(*launch, folder=tmp_path, **own, **variables)))
            # Nodes that start at once on one machine would choose the same names for their sockets.
            wait_until(lambda: has_a_raylet(nodes[-1]))
        head, *others = nodes
        wait_until((tmp_path / "waiting").exists, 400)
        sampler = int(re.findall(r"is process (\d+)", (tmp_path / "run/worker_logs/sampler/rank_0.log").read_text())[0])
        (lost,) = [family for family in map(Command.family, others) if psutil.Process(sampler) in family]
        for process in lost:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        (tmp_path / "open").touch()
        assert head.process.wait(400) == 0, head.output
    assert head.output.count(AGAIN) == 1 and "restarting from" not in head.output and len(drawn(tmp_path / "run")) == 36
