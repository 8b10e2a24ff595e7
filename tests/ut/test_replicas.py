"""Replicas sample by themselves, and get requests as they have room. What is simulated is counted, and not timed."""

import itertools
import random
import signal
from collections import Counter
from contextlib import closing, nullcontext

import numpy as np
import psutil
import pytest
import torch

from benchmarks.simulated_replicas import SimulatedReplicas, generate, long_tailed_lengths
from checkpoint_convert.model_config import read_model_config
from mindrl.checkpoints.saving import Saver
from mindrl.config.schema import Parallel, RoleConfig
from mindrl.protocol.requests import Request, SamplingSettings
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.protocol.specs import EngineSpec, NativeSamplerSpec, Weights
from mindrl.rollout.engine import RolloutEngine
from mindrl.rollout.generator import Generator
from mindrl.sampling.dispatch import Dispatcher
from tests.support import runs, sglang_double, vllm_double
from tests.support.forked_cluster import ForkedGroup
from tests.support.moves import assert_moved_groups_went_on, move_every_group_once
from tests.support.processes import wait_until
from tests.support.wheels import wheel_path

ENDLESS = SamplingSettings(30, frozenset())


def request(group, count, first=0, prompt=range(5, 12)):
    return Request(group, np.array(prompt, np.int32), count, ENDLESS, (0, group), ENDLESS.max_new_tokens, first)


@pytest.mark.parametrize("seed", range(20))
def test_groups_go_in_order_and_whole_to_the_least_loaded_replica_with_room(seed):
    chance = random.Random(seed)
    replicas, max_sequences = chance.randint(1, 5), chance.choice([4, 8, 16])
    dispatcher, groups = Dispatcher(replicas, max_sequences), itertools.count()
    # A (replica, group) for each sample that is out; each group's replica; the groups that have none.
    out, homes, waiting = [], {}, []
    for _ in range(200):
        new, action = [], chance.random()
        if action < 0.15:
            waiting.append(next(groups))
            new = [request(waiting[-1], 1, first) for first in range(chance.randint(1, 6))]
        elif action < 0.25 and homes:  # a further turn
            new = [request(chance.choice(list(homes)), 1)]
        elif out:
            dispatcher.finish(*out.pop(chance.randrange(len(out))))
        for replica, one in dispatcher.deal(new):
            loads = Counter(holder for holder, _ in out)
            if one.group not in homes:
                assert one.group == waiting.pop(0) and loads[replica] < 1.25 * max_sequences
                assert loads[replica] == min(loads[other] for other in range(replicas))
            assert homes.setdefault(one.group, replica) == replica
            out.append((replica, one.group))
        loads = Counter(holder for holder, _ in out)
        assert not waiting or all(loads[replica] > max_sequences for replica in range(replicas))
    assert sorted({one.group for one in dispatcher.withdraw()}) == waiting and homes


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow_after(1)
def test_with_long_tailed_lengths_none_of_64_replicas_idles_while_requests_wait(seed):
    lengths = long_tailed_lengths(groups=384, group_size=16, longest=1024, seed=seed)
    by_room, at_once = (SimulatedReplicas(64, 32, lengths, period=4) for _ in range(2))
    samples = generate(by_room, prompt_length=8)
    assert [len(sample.response_ids) for sample in samples] == lengths.ravel().tolist()
    assert by_room.idle_passes == 0 and by_room.widest_group == 1
    # The count can fail: it does when all is dealt at the start.
    generate(at_once, prompt_length=8, by_room=False)
    assert at_once.idle_passes > 1000 and at_once.now > by_room.now


def _paused_and_undisturbed(worker, model, cases):
    config = read_model_config(model)
    worker.add_engine("actor", EngineSpec(RoleConfig(), config, Weights(str(model), config), "float32", False, 1.0))
    # Prompts take several prefills, and share pages. Some groups wait, and the cache is too small for all that run.
    worker.add_native_sampler("actor", NativeSamplerSpec(6, 160, 16, 64, False, False))
    replica = worker.engines[NATIVE_SAMPLER].replica
    requests = [request(group, 3, prompt=[*range(5, 25), 30 + group, 7, 8]) for group in range(4)]

    def drawn(group=None, after=0):
        replica.submit(requests)
        for step in itertools.count():
            if step == after and group is not None:
                replica.pause_group(group)
            if not replica.is_busy:
                break
            replica.step()
        responses, replica.finished = replica.finished, []
        assert replica.pool.available == replica.capacity
        replica.sleep()
        return sorted((one.group, one.position, one.finish, one.ids.tolist()) for one in responses)

    with torch.no_grad(), worker.engines["actor"].for_sampling():
        return drawn(), [drawn(*case) for case in cases]


def test_the_native_sampler_pauses_one_group_and_leaves_the_others_as_they_were(tiny):
    cases = [(0, 0), (0, 1), (1, 2), (0, 9), (1, 20), (3, 9), (2, 45)]
    with closing(ForkedGroup(1, Parallel())) as rank:
        ((whole, by_case),) = rank.run(_paused_and_undisturbed, tiny(num_hidden_layers=1), cases)
    lengths = set()
    for (paused, _), found in zip(cases, by_case, strict=True):
        for (group, position, finish, ids), expected in zip(found, whole, strict=True):
            if group == paused:
                assert (position, finish) == (expected[1], "paused") and ids == expected[3][: len(ids)]
                lengths.add(len(ids))
            else:
                assert (group, position, finish, ids) == expected
    assert 0 in lengths and len(lengths) > 2


@pytest.mark.parametrize("engine", ["vllm", "native", "sglang"])
@pytest.mark.slow_after(1)
def test_a_group_that_is_moved_goes_on_under_the_same_weights(tiny, tmp_path, forked, monkeypatch, engine):
    """The replicas of vLLM and of the native sampler share their experts, so that an idle one has to step too."""
    paused = move_every_group_once(monkeypatch)
    settings = {"rollout.engine": engine, "cluster.devices": 3, "rollout.devices": 2, "rollout.max_sequences": 8}
    settings |= {"rollout.max_staleness": 1, "rollout.max_new_tokens": 40, "run.save_rollouts": True}
    if engine == "sglang":
        python = sglang_double.install_in_environment(tmp_path / "sglang", wheel_path("sglang", "0.5.23"))
        settings["rollout.python"] = str(python)
    else:
        settings["rollout.parallel.ep"] = 2
    with vllm_double.installed() if engine == "vllm" else nullcontext():
        run = runs.train(tmp_path / "run", runs.sampling_settings(tiny("qwen3_moe", num_hidden_layers=1)), settings)
    assert_moved_groups_went_on(run, paused)


def _has_drawn(worker):
    sampler = worker.engines["sampler"]
    return not sampler.is_looping and len(sampler.outbox)


@pytest.mark.slow
def test_vllm_samples_with_no_call_and_a_stopped_replica_holds_up_no_other(tiny, tmp_path, monkeypatch):
    heard, submit = [], RolloutEngine.submit

    def submit_to_a_stopped_replica(engine, requests):
        workers = engine.sampler.workers
        if requests[0].group < 0:
            return submit(engine, requests)
        stopped = psutil.Process(workers.ranks[0].process.pid)
        stopped.send_signal(signal.SIGSTOP)
        submit(engine, requests)
        # Each has been given two of the six groups. The second draws its own while the driver only looks.
        wait_until(lambda: workers.submit(None, _has_drawn, [None, ()]).result() == [8])
        collect = engine.collect

        def collect_and_then_wake():
            responses = collect()
            heard.extend(one.group for one in responses if one.finish != "paused")
            if len(heard) >= 16:
                stopped.send_signal(signal.SIGCONT)
            return responses

        engine.collect = collect_and_then_wake

    monkeypatch.setattr(RolloutEngine, "submit", submit_to_a_stopped_replica)
    monkeypatch.setattr(Dispatcher, "group_to_move", lambda dispatcher: None)
    pool = {"rollout.engine": "vllm", "cluster.devices": 3, "rollout.devices": 2, "rollout.max_sequences": 4}
    with vllm_double.installed():
        runs.train(
            tmp_path, runs.sampling_settings(tiny(num_hidden_layers=1), 1), pool, {"rollout.prompts_per_step": 6}
        )
    assert set(heard[:16]) == {1, 3, 4, 5} and set(heard[16:]) == {0, 2}


def test_async_sampling_goes_on_during_a_save(tiny, tmp_path, forked, monkeypatch):
    """The replica has room for one group, so only a driver that goes on dealing gets the later steps' samples drawn."""
    launched, unfinished, launch, save, advance = [], [], Generator.launch, Saver.save, Generator._advance

    def advance_only_for_step_1_or_in_a_save(generator):
        if unfinished or not all(episode.finish for episode in launched[:12]):
            advance(generator)

    def slow_save(saver, *arguments, **options):
        unfinished.append(sum(not episode.finish for episode in launched))
        wait_until(lambda: all(episode.finish for episode in launched), 60)
        return save(saver, *arguments, **options)

    def launch_and_keep(*arguments):
        launched.extend(episodes := launch(*arguments))
        return episodes

    monkeypatch.setattr(Generator, "launch", launch_and_keep)
    monkeypatch.setattr(Generator, "_advance", advance_only_for_step_1_or_in_a_save)
    monkeypatch.setattr(Saver, "save", slow_save)
    ahead = {"cluster.devices": 2, "rollout.devices": 1, "rollout.max_staleness": 2, "rollout.max_sequences": 3}
    runs.train(tmp_path, runs.sampling_settings(tiny(num_hidden_layers=1), 3), ahead, {"run.save_interval": 1})
    assert unfinished[0] == 24
