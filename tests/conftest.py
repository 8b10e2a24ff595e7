import functools
import gc
import json
import os
from collections import Counter

import pytest

# The fixtures import what they need, since transformers imports Triton, which must come after `pytest_configure`.


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addoption("--hardware", action="store_true", help="run the tests that need an accelerator, and no others")


def pytest_configure(config):
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  (else the test running beside them starves Ray's workers)
    if not config.getoption("--hardware"):
        os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


def pytest_collection_modifyitems(config, items):
    if config.getoption("--hardware"):
        items[:] = [item for item in items if item.get_closest_marker("hardware")]
    # Ray's many processes would starve a test of many threads, so they run first, beside the system tests.
    items.sort(key=lambda item: item.path.name not in ("test_system.py", "test_ray.py"))
    cases = Counter()
    for item in items:
        if first := item.get_closest_marker("slow_after"):
            cases[item.function] += 1
            if cases[item.function] > first.args[0]:
                item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("hardware") and not config.getoption("--hardware"):
            item.add_marker(pytest.mark.skip(reason="needs --hardware and an accelerator"))
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports what is never collected as leaked


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """A run ends with a collection, which need not walk through all that has been imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, made once. Tests that change it copy it first."""
    from tests.support import tiny_models

    @functools.cache
    def saved(family, options):
        return tiny_models.save(tmp_path_factory.mktemp(family), family, **json.loads(options))

    return lambda family="llama", **options: saved(family, json.dumps(options, sort_keys=True))


@pytest.fixture(scope="session")
def rollouts(tmp_path_factory):
    from tests.support.runs import random_rollouts, write_jsonl

    return write_jsonl(tmp_path_factory.mktemp("rollouts") / "saved.jsonl", random_rollouts(steps=4))


@pytest.fixture
def drawn(monkeypatch):
    """The calls that agents make during the test."""
    from tests.support.agent_runs import record_calls

    return record_calls(monkeypatch)


@pytest.fixture
def forked(monkeypatch):
    """Runs of several devices use forked ranks instead of Ray."""
    from mindrl.cluster import connect
    from tests.support.forked_cluster import ForkedCluster

    usual = connect._cluster

    def choose(recipe, device, pools):
        return (
            ForkedCluster(device, recipe.cluster.env)
            if sum(pool.devices for pool in pools) > 1
            else usual(recipe, device, pools)
        )

    monkeypatch.setattr(connect, "_cluster", choose)
