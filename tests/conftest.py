import functools
import json

import pytest

from tests.support import tiny_models
from tests.support.forked_cluster import ForkedCluster
from tests.support.runs import random_rollouts, write_jsonl


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "slow" in item.keywords and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, made once. Tests that change it copy it first."""

    @functools.cache
    def saved(family, options):
        return tiny_models.save(tmp_path_factory.mktemp(family), family, **json.loads(options))

    return lambda family="llama", **options: saved(family, json.dumps(options, sort_keys=True))


@pytest.fixture(scope="session")
def rollouts(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("rollouts") / "saved.jsonl", random_rollouts(steps=4))


@pytest.fixture
def forked(monkeypatch):
    """Runs of several devices use forked ranks instead of Ray."""
    from mindrl.cluster import connect

    usual = connect._cluster

    def choose(recipe, device, pools):
        return ForkedCluster() if sum(pool.devices for pool in pools) > 1 else usual(recipe, device, pools)

    monkeypatch.setattr(connect, "_cluster", choose)
