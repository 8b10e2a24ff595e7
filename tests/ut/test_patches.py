import re
import statistics
from contextlib import closing

import pytest
import torch

import patches
from mindrl.config.schema import Parallel
from patches import Patch, PatchError
from tests.support.forked_cluster import ForkedGroup
from tests.support.stock_megatron import reduce_transposed


def test_patches_are_applied_by_a_call_and_can_be_undone():
    from megatron.core.pipeline_parallel import schedules

    type_name = torch.Tensor.type
    assert schedules.torch is torch and not any(patch.applied for patch in patches.PATCHES)
    patches.apply_patches(patches.get_device("cpu"))
    try:
        assert schedules.torch.zeros(1, device="cuda").device.type == "cpu"
        assert torch.zeros(1).type() == "torch.FloatTensor"  # others keep the real torch
    finally:
        patches.undo_patches()
    assert schedules.torch is torch and torch.Tensor.type is type_name


@pytest.mark.parametrize(
    ("target", "parameters"), [("statistics:mean", "values"), ("statistics:absent", None), ("json.*:absent", None)]
)
def test_a_patch_checks_its_target_first(target, parameters):
    mean = statistics.mean
    with pytest.raises(PatchError, match=rf"{re.escape(target)} does not fit .* works with 0.16.1 to"):
        Patch(target, lambda old, device: None, "", parameters=parameters).apply(patches.get_device("cpu"))
    assert statistics.mean is mean


def test_a_patch_that_does_not_fit_leaves_none_in_force(monkeypatch):
    monkeypatch.setattr("megatron.core.tensor_parallel.mappings._reduce", lambda input_, group, new: None)
    with pytest.raises(PatchError, match=r"mappings:_reduce .* takes \(input_, group, new\)"):
        patches.apply_patches(patches.get_device("cpu"))
    assert not any(patch.applied for patch in patches.PATCHES)


def test_a_gradient_that_is_not_contiguous_is_still_reduced():
    with closing(ForkedGroup(2, Parallel(tp=2))) as ranks:
        assert ranks.run(reduce_transposed) == [2, 2]
