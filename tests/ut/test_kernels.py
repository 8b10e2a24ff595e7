"""Kernels, one at a time."""

import gc
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl.data.packing import pack
from mindrl.models.logprobs import Head, logprobs_and_entropy
from patches import Angles, Device, SegmentTree
from patches.operators import reference, varlen_attention
from patches.operators.triton_kernels import triton_kernels
from tests.support import runs
from tests.support.torch_npu_double import attend_by_sequence

CPU = torch.device("cpu")
QUICK = settings(max_examples=12, deadline=None, derandomize=True)
# The interpreter gets bfloat16 wrong, so that type is only compiled.
TYPES = st.sampled_from([(torch.float32, 1e-5), (torch.float16, 2e-3)])


class Interpreted(Device):
    name = "cpu"

    def all_kernels(self):
        return triton_kernels()


@pytest.fixture(scope="module")
def triton():
    pytest.importorskip("triton")
    device = Interpreted()
    yield device
    assert not device.notices


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_agree(function, plain, inputs, dtype, tolerance):
    """Forward and backward, with `plain` in float64."""
    results = []
    for form, type_ in ((function, dtype), (plain, torch.float64)):
        leaves = [tensor.to(dtype).to(type_).requires_grad_() for tensor in inputs]
        output = form(*leaves)
        grads = torch.autograd.grad(output, leaves, normal(*output.shape, seed=9).to(dtype).to(output.dtype))
        results.append(dict(enumerate(tensor.detach().double() for tensor in (output, *grads))))
    runs.assert_close_per_tensor(*results, tolerance)


@QUICK
@given(st.integers(1, 70), st.sampled_from([3, 7, 64, 577, 1025]), TYPES)
def test_tritons_rms_norm_and_swiglu(triton, rows, width, type_):
    def norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight

    assert_agree(partial(triton.rms_norm, eps=0.1), norm, [normal(rows, 1, width), normal(width, seed=1)], *type_)
    gated = normal(rows % 5 + 1, 2 * width + 3) * 4
    assert_agree(
        lambda x: triton.swiglu(x[:, 3:]),
        lambda x: x[:, 3 : 3 + width] * x[:, 3 : 3 + width].sigmoid() * x[:, 3 + width :],
        [gated],
        *type_,
    )


@QUICK
@given(st.integers(1, 9), st.integers(1, 19), st.sampled_from([1, 3, 32, 40]), TYPES)
def test_tritons_rotation(triton, tokens, heads, pairs, type_):
    radians = normal(tokens, pairs, seed=1) * 50

    def as_complex_numbers(x):
        turned = torch.complex(*x[..., 1:].chunk(2, -1)) * 1.2 * torch.exp(1j * radians.double())[:, None]
        return torch.cat([turned.real, turned.imag], -1)

    angles = Angles(radians, 1.2, type_[0])
    assert_agree(
        lambda x: triton.rotate(x[..., 1:], angles), as_complex_numbers, [normal(tokens, heads, 2 * pairs + 1)], *type_
    )


@QUICK
@given(st.integers(1, 9), st.integers(2, 300), st.sampled_from([0.6, 1.0]), st.booleans(), TYPES)
def test_tritons_logprobs_and_entropy(triton, rows, vocab, temperature, with_entropy, type_):
    positions, targets = torch.arange(2 * rows) % rows, torch.arange(2 * rows) * 37 % vocab
    head = Head(triton, temperature, range(vocab), (4, 97))

    def plain(hidden, weight):
        logprobs = (hidden @ weight.T / temperature).log_softmax(1)
        return logprobs[positions, targets], -(logprobs.exp() * logprobs).sum(1)[positions]

    def joined(function):
        return lambda *tensors: torch.stack(function(*tensors)[: 1 + with_entropy])

    tiled = partial(logprobs_and_entropy, positions=positions, targets=targets, head=head)
    assert_agree(joined(tiled), joined(plain), [normal(rows, 5), normal(vocab, 5, seed=1)], *type_)


@pytest.mark.parametrize(("check", "interpreted", "says"), [("compile_all", "0", "7 kernels"), ("far_rows", "1", "")])
def test_triton_kernels_compile_and_reach_past_2_to_the_31(triton, tmp_path, check, interpreted, says):
    environment = {**os.environ, "TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.support.triton_checks", check]
    result = subprocess.run(command, capture_output=True, text=True, cwd=runs.ROOT, env=environment)
    assert result.returncode == 0 and says in result.stdout, result.stderr


def attend(query, key, value, sequences, scale):
    return attend_by_sequence(query, key, value, sequences.query_ends, sequences.key_ends, scale, causal=True)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=7), min_size=1, max_size=7),
    st.integers(1, 5),
    st.integers(3, 30),
)
def test_attention_by_sequences_keeps_to_a_kernels_limits(sequences, most_sequences, most_keys):
    stops = pack([np.array(sequence) for sequence in sequences]).subtree_stops
    tree, index = SegmentTree(stops, CPU), np.arange(len(stops))
    hidden = torch.from_numpy((index > index[:, None]) | (index[:, None] >= stops))

    def masked(query, key, value):
        scores = (torch.einsum("qhd,kd->hqk", query, key[:, 0]) * 0.4).masked_fill(hidden, -torch.inf)
        return torch.einsum("hqk,kd->qhd", scores.softmax(-1), value[:, 0]) + 0 * query.sum()

    def limited(query, key, value, call, scale):
        assert len(call.key_ends) <= most_sequences and (len(key) <= most_keys or len(call.key_ends) == 1)
        return attend(query, key, value, call, scale)

    inputs = [normal(len(stops), heads, size, seed=size + heads) for heads, size in ((2, 6), (1, 6), (1, 3))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen_attention, "_MOST_KEYS", most_keys)
        split = partial(varlen_attention.varlen_tree_attention, limited, most_sequences, tree=tree, scale=0.4)
        assert_agree(split, masked, inputs, torch.float32, 1e-4)


def test_copies_of_a_prompts_keys_are_not_kept_for_the_backward_pass():
    tree = SegmentTree(pack([np.array([0] * 9 + [last]) for last in range(8)]).subtree_stops, CPU)
    query, key, value = (normal(17, 1, 8, seed=seed).requires_grad_() for seed in range(3))
    copies = []

    def saving(query, key, value, sequences, scale):
        copies.append(torch.multiprocessing.reductions.StorageWeakRef(key.untyped_storage()))
        return query * (key * value).sum()

    output = varlen_attention.varlen_tree_attention(saving, 99, query, key, value, tree, 1.0)
    gc.collect()
    assert copies[0].expired()
    output.sum().backward()
    times_seen = torch.tensor([9.0] * 9 + [1] * 8)[:, None, None]
    torch.testing.assert_close(key.grad, query.sum().detach() * value.detach() * times_seen)


def test_sorting_tokens_by_expert_on_paper():
    tokens, experts = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[2, 0], [0, 1], [1, 2]])
    copies, places = reference.permute(tokens, experts)
    assert copies.flatten().tolist() == [1, 2, 2, 3, 1, 3] and places.tolist() == [[4, 0], [1, 2], [3, 5]]
    assert reference.unpermute(copies * torch.arange(6)[:, None], places).flatten().tolist() == [4, 6, 24]
