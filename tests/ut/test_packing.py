"""Packing, batching, and the operators that work on a packed stream."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl.data.batching import plan_micro_batches
from mindrl.data.packing import pack
from mindrl.data.sample import Sample
from mindrl.models.logprobs import Head, logprobs_and_entropy
from patches import Device, SegmentTree, get_device

seeded = settings(derandomize=True, deadline=None, max_examples=40)
sequences = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=8), max_size=8)


@seeded
@given(sequences, st.integers(1, 4))
def test_each_prefix_is_packed_once_and_sees_only_its_ancestors(listed, multiple):
    packed = pack([np.array(sequence) for sequence in listed], multiple)
    prefixes = {tuple(sequence[: end + 1]) for sequence in listed for end in range(len(sequence))}
    assert (
        len(packed.tokens) % multiple == 0
        and len(prefixes) <= len(packed.tokens) <= max(len(prefixes), 1) + multiple - 1
    )
    for sequence, path in zip(listed, packed.paths, strict=True):
        assert packed.tokens[path].tolist() == sequence
        assert packed.positions[path].tolist() == list(range(len(sequence)))
        for depth, token in enumerate(path):
            assert [key for key in range(token + 1) if token < packed.subtree_stops[key]] == path[: depth + 1].tolist()


def random_tree(seed, longest):
    random, listed = np.random.default_rng(seed), [np.zeros(0, dtype=int)]
    for _ in range(random.integers(1, 9)):
        parent = listed[random.integers(len(listed))]
        listed.append(
            np.append(parent[: random.integers(len(parent) + 1)], random.integers(0, 99, random.integers(1, longest)))
        )
    return pack(listed[1:], 4)


@pytest.mark.parametrize("device", [get_device("cpu"), Device()], ids=["cpu", "portable"])
@seeded
@given(st.integers(0, 999), st.sampled_from([6, 70, 300]), st.sampled_from([(4, 4, 8), (6, 2, 5), (2, 1, 12)]))
def test_tree_attention_equals_a_dense_mask(device, seed, longest, sizes):
    packed, (heads, kv_heads, value_size) = random_tree(seed, longest), sizes
    count, generator = len(packed.tokens), torch.Generator().manual_seed(seed)
    shapes = (heads, 8), (kv_heads, 8), (kv_heads, value_size), (heads, value_size)
    *inputs, output_grad = (torch.randn(count, *shape, generator=generator, requires_grad=True) for shape in shapes)
    index = torch.arange(count)
    mask = (index <= index[:, None]) & (index[:, None] < torch.from_numpy(packed.subtree_stops))
    dense = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in inputs), mask, scale=0.3, enable_gqa=True)
    found = device.tree_attention(*inputs, SegmentTree(packed.subtree_stops, torch.device("cpu")), 0.3)
    results = [(out, *torch.autograd.grad(out, inputs, output_grad)) for out in (found, dense.transpose(0, 1))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def test_no_mask_grows_with_the_stream():
    packed = pack([np.append(np.arange(5000), np.full(3000, ending)) for ending in range(4)])
    assert all(call.mask is None for call in SegmentTree(packed.subtree_stops, torch.device("cpu")).calls)


@pytest.mark.parametrize("device", [get_device("cpu"), Device()], ids=["cpu", "portable"])
@pytest.mark.parametrize("counts", [[2, 0, 5], [0, 0, 0]])
def test_grouped_matmul(device, counts):
    inputs, weights = torch.randn(sum(counts), 8, requires_grad=True), torch.randn(3, 8, 4, requires_grad=True)
    expected = torch.cat([rows @ weight for rows, weight in zip(inputs.split(counts), weights, strict=True)])
    found = device.grouped_matmul(inputs, weights, torch.tensor(counts))
    torch.testing.assert_close(
        *[(out, *torch.autograd.grad(out.square().sum(), (inputs, weights))) for out in (found, expected)]
    )


def tiled_head(vocab, temperature=1.0, tile=(5, 7)):
    device = get_device("cpu")
    return Head(device, temperature, range(vocab), tile)


@seeded
@given(st.integers(0, 999), st.floats(0.1, 2.0), st.booleans())
def test_tiled_logprobs_equal_the_full_softmax(seed, temperature, with_entropy):
    torch.manual_seed(seed)
    hidden, weight = torch.randn(12, 6, requires_grad=True), torch.randn(32, 6, requires_grad=True)
    positions, targets, factors = torch.randint(12, (20,)), torch.randint(30, (20,)), torch.randn(2, 20)
    full = (hidden.double() @ weight[:30].double().T / temperature).log_softmax(1)  # two rows are padding
    expected = full[positions, targets].float(), -(full.exp() * full).sum(1)[positions].float()
    results = []
    for logprobs, entropy in (
        logprobs_and_entropy(hidden, weight, positions, targets, tiled_head(30, temperature)),
        expected,
    ):
        loss = logprobs @ factors[0] + (entropy @ factors[1] if with_entropy else 0)
        results.append((logprobs, entropy, *torch.autograd.grad(loss, (hidden, weight))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_nothing_vocabulary_wide_is_kept_for_backward():
    hidden, weight = (torch.randn(rows, 16, dtype=torch.bfloat16, requires_grad=True) for rows in (512, 4096))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        index = torch.arange(512)
        logprobs, _ = logprobs_and_entropy(hidden, weight, index, index, tiled_head(4096, tile=(64, 1024)))
    assert saved and max(tensor.numel() for tensor in saved if tensor is not weight) <= hidden.numel()
    torch.testing.assert_close(logprobs, (hidden.float() @ weight.float().T).log_softmax(1)[index, index])


def grouped_samples(groups):
    """With nothing in common but a group's prompt."""
    prompts = [np.full(prompt, i) for i, (prompt, _) in enumerate(groups)]
    return [
        Sample(i, prompts[i], np.full(n, j)) for i, (_, lengths) in enumerate(groups) for j, n in enumerate(lengths)
    ]


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=5)), max_size=12),
    st.integers(1, 4),
    st.integers(1, 120),
    st.integers(1, 3),
)
def test_micro_batches(groups, ranks, budget, multiple):
    samples = grouped_samples(groups)
    plan = plan_micro_batches(samples, ranks, budget, 64, multiple)
    batches = [batch for rank in plan for batch in rank]
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    assert len(plan) == ranks and len(set(map(len, plan))) == 1 and len(plan[0]) % multiple == 0
    for batch in (batch for batch in batches if len(batch) > 1):
        prompts = sum(groups[group][0] for group in {samples[index].group for index in batch})
        assert prompts + sum(len(samples[index].response_ids) for index in batch) <= budget
    for group, (prompt, lengths) in enumerate(groups):
        if prompt + sum(lengths) <= budget:
            assert sum(any(samples[index].group == group for index in batch) for batch in batches) == 1


@seeded
@given(st.lists(st.tuples(sequences.filter(len), sequences), max_size=6), st.integers(1, 3), st.integers(1, 40))
def test_shared_prefixes_keep_to_the_budget(groups, ranks, budget):
    prompts = [np.array(listed[0]) for listed, _ in groups]
    samples = [Sample(i, prompts[i], np.array(response)) for i, (_, listed) in enumerate(groups) for response in listed]
    for shares in (True, False):
        batches = [batch for rank in plan_micro_batches(samples, ranks, budget, 64, shares=shares) for batch in rank]
        assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
        for batch in (batch for batch in batches if len(batch) > 1):
            whole = [np.append(samples[index].prompt_ids, samples[index].response_ids) for index in batch]
            assert (len(pack(whole).tokens) if shares else sum(map(len, whole))) <= budget


def test_a_prefix_of_all_groups_and_equal_responses_are_counted_once():
    prompts = [np.append(np.arange(100), [group] * 5) for group in (3, 1, 2)]
    samples = [Sample(g, prompt, np.full(10, i % 2)) for g, prompt in enumerate(prompts) for i in range(8)]
    assert [len(plan_micro_batches(samples, 1, budget, 64)[0]) for budget in (100 + 3 * 25, 174, 125)] == [1, 2, 3]


@pytest.mark.parametrize(("shared", "count"), [(1, 4), (5, 2), (50, 1)])
def test_a_smaller_budget_is_taken_only_where_it_repeats_little(shared, count):
    samples = [Sample(group, np.append(np.zeros(shared), group + 1), np.zeros(59)) for group in range(4)]
    assert len(plan_micro_batches(samples, 1, 400, 64, smaller_budgets=(115, 200))[0]) == count


def test_micro_batches_are_of_like_sizes():
    assert list(map(len, plan_micro_batches(grouped_samples([(9, [1])] * 10), 1, 90, 64)[0])) == [5, 5]


def test_ranks_are_balanced_by_cost_and_not_by_tokens():
    # One sequence of 4,000 tokens costs more attention than six of 1,000.
    plan = plan_micro_batches(grouped_samples([(3999, [1])] + [(999, [1])] * 6), 2, 10**6, hidden_size=64)
    assert plan == [[[0]], [[1, 2, 3, 4, 5, 6]]]
