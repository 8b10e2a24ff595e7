"""What a step may not do on Ascend. test_device_paths.py holds whole runs to the same."""

import os
from contextlib import closing
from itertools import product

import numpy as np
import pytest
import torch

from checkpoint_convert.model_config import parse_model_config
from mindrl.algorithms.names import POLICY_LOSSES
from mindrl.algorithms.objectives import PolicyObjective
from mindrl.cluster import communicators
from mindrl.config.schema import Algorithm, Parallel, RoleConfig
from mindrl.data.sample import Sample
from mindrl.protocol.specs import EngineSpec
from mindrl.user_code import find_function
from patches import get_device
from tests.support import budgets, step_watch
from tests.support.device_doubles import DoubleNpu
from tests.support.forked_cluster import ForkedGroup

EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture
def watched():
    watch = step_watch.StepWatch(DoubleNpu(), is_step=True)
    watch.is_all_on_the_device = True
    return watch


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x, ids: torch.nextafter(x, x), "nextafter runs on the host"),
        (lambda x, ids: torch.searchsorted(x[0, 0], x[0, 0]), "searchsorted of torch.int64 runs on AI CPU"),
        (lambda x, ids: ids.int().cumsum(0), "cumsum of torch.int64"),
        (lambda x, ids: ids.sort(), "sort of torch.int64"),
        (lambda x, ids: ids // 2, "floor_divide of torch.int64"),
        (lambda x, ids: ids.short() >= 0, "ge of torch.int16"),
        (lambda x, ids: ids.byte().bool(), "a cast from torch.uint8 to torch.bool"),
        (lambda x, ids: x.__setitem__((ids, slice(None), ids), x[0].clone()), "indices that are not adjacent"),
        (lambda x, ids: x[x > 0], "index with a mask"),
        (lambda x, ids: x.erfc(), "erfc is not in the table"),
    ],
)
def test_the_watch_names_a_slow_operator(watched, work, reason):
    tensors = torch.ones(2, 2, 2), torch.arange(2)
    with watched, pytest.raises(AssertionError, match=reason):
        work(*tensors)


def test_every_loss_keeps_to_the_ai_cores_in_both_passes(watched):
    names = ("logprobs", "entropy", "old_logprobs", "reference_logprobs", "sampler_logprobs", "advantages", "weights")
    tokens = {name: torch.rand(5, requires_grad=name in names[:2]) for name in names}
    tokens["samples"] = torch.tensor([0, 0, 1, 1, 1])
    choices = POLICY_LOSSES, ("k1", "k2", "k3"), ("truncate", "mask"), ("token", "sequence")
    for loss, estimator, correction, level in product(*choices):
        importance = {"correction": correction, "level": level}
        algorithm = Algorithm(policy_loss=loss, kl_estimator=estimator, entropy_coef=0.1, importance=importance)
        objective = PolicyObjective(algorithm, find_function("", loss, POLICY_LOSSES), 0.1)
        with watched:
            objective(tokens)[0].backward()
    assert tokens["logprobs"].grad.abs().min() > 0


def _update(worker, role, warms):
    """In float16, which has the portable sorting of tokens; with replayed routes."""
    if not warms:
        communicators.open_for_engine = lambda *arguments: None
    model = parse_model_config({**budgets._QWEN3, **EXPERTS, "num_hidden_layers": 1})
    worker.call(None, "self_test", "float16", True)
    worker.call(None, "add_engine", "actor", EngineSpec(role, model, None, "float16", True, 1.0, replays_routes=True))
    ids, routes = np.arange(4, dtype=np.int32), np.tile(np.int16([1, 3]), (7, 1, 1))
    sample = Sample(0, ids, ids, columns={"advantages": 1.0, "weights": 0.1}, routes=routes)
    objective = PolicyObjective(Algorithm(), find_function("", "ppo", POLICY_LOSSES), 0.0)
    try:
        return worker.call("actor", "update", [[sample]], objective, list(sample.columns), 0.0).outcome
    except AssertionError as error:
        return str(error)


@pytest.mark.parametrize(("warms", "outcome"), [(True, "applied"), (False, "a step opens the communicator")])
@pytest.mark.slow_after(1)
def test_an_update_with_experts_finds_its_communicators_open(warms, outcome):
    role = RoleConfig(parallel={"ep": 2}, moe={"balance_loss_coef": 0.01}, optimizer={"initial_loss_scale": 1})
    with closing(ForkedGroup(2, role.parallel, DoubleNpu())) as ranks:
        ranks.run(step_watch.watch)
        assert all(found.startswith(outcome) for found in ranks.run(_update, role, warms))


def _hccl_settings_after_joining(worker, own):
    os.environ.update(own)
    worker.join(0, 1, None, DoubleNpu(), 0, Parallel())
    return {name: value for name, value in os.environ.items() if name.startswith("HCCL_")}


def test_hccl_waits_for_slow_ranks_and_takes_free_ports_unless_the_user_says_otherwise():
    with closing(ForkedGroup(1, None)) as rank:
        assert rank.run(_hccl_settings_after_joining, {"HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050"})[0] == {
            # The tops of the ranges in HCCL's documentation.
            "HCCL_CONNECT_TIMEOUT": "7200",
            "HCCL_EXEC_TIMEOUT": "17340",
            "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
            "HCCL_NPU_SOCKET_PORT_RANGE": "61000-61050",
            "HCCL_SOCKET_IFNAME": "lo",
        }
    assert not get_device("cuda").worker_environment
