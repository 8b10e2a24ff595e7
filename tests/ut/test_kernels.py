"""Kernels, one at a time."""

import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl.data.packing import pack
from mindrl.models.logprobs import Head, logprobs_and_entropy
from patches import Angles, Device, SegmentTree, get_device
from patches.operators import reference, varlen_plan
from patches.operators.triton_kernels import triton_kernels
from patches.operators.varlen_attention import VarlenKernel, varlen_tree_attention
from tests.support import runs, varlen_double
from tests.support.processes import Command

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
@given(st.integers(1, 4), st.sampled_from([3, 64, 1025]), TYPES)
def test_tritons_other_gates(triton, rows, width, type_):
    def geglu(x):
        gate, up = x.chunk(2, -1)
        return gate * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up

    def clamped(x):
        gate, up = x[:, :width].clamp(max=2.5), x[:, width:].clamp(-2.5, 2.5)
        return gate / (1 + torch.exp(-1.7 * gate)) * (up + 1)

    gate_and_up = normal(rows, 2 * width) * 3
    assert_agree(triton.geglu, geglu, [gate_and_up], *type_)
    assert_agree(partial(triton.clamped_swiglu, alpha=1.7, limit=2.5), clamped, [gate_and_up], *type_)
    assert_agree(
        lambda values, among_others: triton.sigmoid_gate(values, among_others[:, :, 2:]),
        lambda values, among_others: values / (1 + torch.exp(-among_others[:, :, 2:])),
        [normal(rows, 3, width), normal(rows, 3, width + 2, seed=1) * 3],
        *type_,
    )


@QUICK
@given(st.integers(1, 4), st.sampled_from([(6, 1), (6, 3), (20, 4), (64, 32)]), st.booleans(), st.booleans())
def test_rotating_a_part_of_each_head_into_the_cache(triton, group, sizes, gated, normed):
    (size, pairs), slots = sizes, torch.tensor([5, 0, 2], dtype=torch.int32)
    qkv, radians = normal(3, 2, group * (1 + gated) + 2, size), normal(3, pairs, seed=1) * 50
    gains = tuple(normal(2, size, seed=2)) if normed else (None, None)

    def expected(heads, gain):
        heads = heads / (heads.square().mean(-1, keepdim=True) + 0.1).sqrt() * gain if normed else heads
        turned = torch.complex(*heads[..., : 2 * pairs].chunk(2, -1)) * 1.2 * torch.exp(1j * radians)[:, None]
        return torch.cat([turned.real, turned.imag, heads[..., 2 * pairs :]], -1)

    for form in (triton, reference):
        keys, values = torch.zeros(2, 2, 4, 2, size)
        query = form.rotate_and_cache(qkv, *gains, 0.1, Angles(radians, 1.2, torch.float32), keys, values, slots, gated)
        torch.testing.assert_close(query, expected(qkv[:, :, :group].flatten(1, 2), gains[0]))
        torch.testing.assert_close(keys.flatten(0, 1)[slots], expected(qkv[:, :, -2], gains[1]))
        assert torch.equal(values.flatten(0, 1)[slots], qkv[:, :, -1]) and (keys != 0).sum() == 3 * 2 * size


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


def run_alone(folder, module, *arguments, interpreted):
    variables = {"PYTHONPATH": str(runs.ROOT), "TRITON_INTERPRET": interpreted, "TRITON_CACHE_DIR": str(folder)}
    with Command(sys.executable, "-m", f"tests.support.{module}", *arguments, folder=folder, **variables) as command:
        return command.finish(0)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow_after(1)
def test_triton_kernels_compile(triton, tmp_path, capability):
    assert " kernels" in run_alone(tmp_path, "triton_compiling", capability, interpreted="0")


def test_triton_kernels_reach_past_2_to_the_31(triton, tmp_path):
    run_alone(tmp_path, "triton_far_rows", interpreted="1")


@QUICK
@given(st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(any), st.sampled_from([(5, 131), (130, 16)]), TYPES)
def test_tritons_expert_weight_gradients(triton, counts, sizes, type_):
    inputs, grads = (normal(sum(counts), size, seed=size).to(type_[0]) for size in sizes)
    total = normal(len(counts), *sizes)
    pairs = zip(inputs.double().split(counts), grads.double().split(counts), strict=True)
    expected = total + torch.stack([left.T @ right for left, right in pairs])
    triton.add_grouped_product(total, inputs, grads, torch.tensor(counts))
    # In half precision too, nothing is rounded on the way.
    torch.testing.assert_close(total.double(), expected, rtol=1e-5, atol=1e-5)


def varlen_kernel(most_sequences, seen=None):
    def ends(call):
        assert len(call.key_ends) <= most_sequences and min(call.key_lengths) > 0
        return call.query_ends, call.key_ends

    def forward(query, key, value, call, scale):
        if seen is not None:
            seen.append((query, key))
        output, peak, mass = varlen_double.forward(query, key, value, *ends(call), scale, call.causal)
        return output, peak + mass.log()

    def backward(grad, query, key, value, output, logsumexp, call, scale):
        return varlen_double.backward(
            grad, query, key, value, output, logsumexp, *ends(call), scale, call.causal, torch.nan
        )

    return VarlenKernel(forward, backward, most_sequences)


def masked_attention(stops, query, key, value, cached=None):
    index = np.arange(len(stops))
    queries = index[:, None] if cached is None else index[~cached, None]
    hidden = torch.from_numpy((index > queries) | (queries >= stops))
    scores = (torch.einsum("qhd,kd->hqk", query, key[:, 0]) * 0.4).masked_fill(hidden, -torch.inf)
    return torch.einsum("hqk,kd->qhd", scores.softmax(-1), value[:, 0])


TREES = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=7)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(TREES, st.integers(1, 9), st.integers(1, 4))
def test_attention_by_levels_keeps_to_a_kernels_limits(sequences, most_sequences, short):
    stops = pack([np.array(sequence) for sequence in sequences]).subtree_stops
    inputs = [normal(len(stops), heads, size, seed=size + heads) for heads, size in ((2, 6), (1, 6), (1, 3))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen_plan, "_SHORT", short)
        split = partial(varlen_tree_attention, varlen_kernel(most_sequences), tree=SegmentTree(stops, CPU), scale=0.4)
        results = []
        for form in (split, partial(masked_attention, stops)):
            leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            output = form(*leaves)
            results.append([output, *torch.autograd.grad(output, leaves, normal(*output.shape, seed=9))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(TREES, st.sampled_from([1, 30]), st.integers(1, 9), st.randoms(use_true_random=False))
def test_a_prefill_attends_to_cached_tokens(sequences, stretch, most_sequences, random):
    packed = pack([np.repeat(sequence, stretch) for sequence in sequences])
    stops, cached = packed.subtree_stops, np.ones(len(packed.tokens), bool)
    for path in packed.paths:
        cached[path[random.randrange(len(path)) :]] = False
    query, key, value = (
        normal(int((~cached).sum()), 2, 6),
        normal(len(stops), 1, 6, seed=1),
        normal(len(stops), 1, 3, seed=2),
    )
    expected = masked_attention(stops, query, key, value, cached)
    by_levels = partial(varlen_tree_attention, varlen_kernel(most_sequences))
    for attend in (by_levels, reference.prefill_attention, get_device("cpu").prefill_attention):
        torch.testing.assert_close(attend(query, key, value, SegmentTree(stops, CPU, cached), 0.4), expected)


@pytest.mark.parametrize(("begin_alike", "calls"), [(False, 3), (True, 4)])
def test_tree_attention_copies_none_of_a_prompts_keys(begin_alike, calls):
    """Four prompts after one system prompt. Responses that begin alike make the tree seven levels deeper."""
    prompts = [np.append(np.zeros(40), np.full(60, group)) for group in range(1, 5)]
    responses = [np.append(np.zeros(begin_alike * index), np.full(50, index + 1)) for index in range(8)]
    packed = pack([np.append(prompt, response) for prompt in prompts for response in responses])
    # Each key holds its position.
    key, seen = torch.from_numpy(packed.positions).float()[:, None, None].repeat(1, 1, 8), []
    varlen_tree_attention(varlen_kernel(99, seen), key, key, key, SegmentTree(packed.subtree_stops, CPU), 1.0)
    copies = [keys for _, keys in seen if keys.untyped_storage().data_ptr() != key.untyped_storage().data_ptr()]
    assert len(seen) == calls and len(copies) == begin_alike
    # A segment with nothing to gather is lent one key, whose result is unused.
    assert all(int((keys[:, 0, 0] < 100).sum()) <= len(prompts) and len(keys) < 200 for keys in copies)


@QUICK
@given(st.integers(1, 9), st.integers(1, 3), st.sampled_from([5, 1030]), TYPES)
def test_tritons_copies_for_experts_and_their_sum(triton, tokens, k, width, type_):
    experts = normal(tokens, 4).argsort()[:, :k]

    def through_experts(x):
        copies, places = triton.permute(x, experts)
        return triton.unpermute(copies * (1 + experts.flatten().sort().values[:, None]), places)

    assert_agree(through_experts, lambda x: x * (1 + experts).sum(1, keepdim=True), [normal(tokens, width)], *type_)


def test_a_plugins_kernel_still_gets_the_tree_as_sequences():
    (call,) = SegmentTree(pack([np.array([0, 0, 1]), np.array([0, 0, 2, 2])]).subtree_stops, CPU).as_sequences(9, 99)
    assert (call.query_ends, call.key_ends, call.keys.tolist()) == ([2, 3, 5], [2, 5, 9], [0, 1, 0, 1, 2, 0, 1, 3, 4])


def test_sorting_tokens_by_expert_on_paper():
    tokens, experts = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([[2, 0], [0, 1], [1, 2]])
    copies, places = reference.permute(tokens, experts)
    assert copies.flatten().tolist() == [1, 2, 2, 3, 1, 3] and places.tolist() == [[4, 0], [1, 2], [3, 5]]
    assert reference.unpermute(copies * torch.arange(6)[:, None], places).flatten().tolist() == [4, 6, 24]
