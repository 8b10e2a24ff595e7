"""From logits to tokens, in plain torch and in Triton."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mindrl.protocol.requests import SamplingSettings
from mindrl.sampling.native.filters import Filters, logit_floors, nucleus
from patches.operators import reference
from patches.operators.triton_kernels import triton_kernels


@pytest.fixture(params=["portable", "triton"], scope="module")
def operator(request):
    if request.param == "portable":
        return reference.draw_tokens
    pytest.importorskip("triton")
    return triton_kernels()["draw_tokens"].run


def draw(operator, logits, uniforms, rows):
    """`rows` has each row's filters."""
    rows = [SamplingSettings(1, frozenset(), **filters) for filters in rows]
    table = torch.tensor([[one.temperature, one.top_k, one.top_p, one.min_p] for one in rows], dtype=torch.float32).T
    return operator(logits, uniforms, table[0], logit_floors(logits, table, Filters.of(rows)))


SHARES = [
    ({}, [0.1, 0.4, 0.2, 0.3]),
    ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
    ({"temperature": 0.0}, [0, 1, 0, 0]),
    ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
    ({"top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
    ({"top_k": -1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ({"top_p": 0.01}, [0, 1, 0, 0]),
    ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ({"min_p": 0.5, "temperature": 0.5}, [0, 16 / 25, 0, 9 / 25]),
]


@pytest.mark.parametrize("cases", [*([case] for case in SHARES), SHARES])
def test_tokens_are_drawn_in_proportion_by_each_rows_own_settings(cases):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(2001 * len(cases), 4)
    rows = [filters for filters, _ in cases for _ in range(2001)]
    tokens, _ = draw(reference.draw_tokens, logits, torch.linspace(0, 1, 2001).repeat(len(cases)), rows)
    for own, (_, shares) in zip(tokens.split(2001), cases, strict=True):
        found = (own.bincount(minlength=4) / 2001).tolist()
        assert found == pytest.approx(shares, abs=1e-3)
        assert [share == 0 for share in found] == [share == 0 for share in shares]


def test_logprobs_are_after_temperature_and_before_filters(operator):
    logits = torch.tensor([[0, math.log(2)]] * 2)
    _, logprobs = draw(operator, logits, torch.zeros(2), [{"temperature": 0.5, "top_k": 1}, {"temperature": 0.0}])
    assert logprobs.tolist() == pytest.approx([math.log(0.8), math.log(2 / 3)])


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([1, 127, 128, 2049, 7000]), st.booleans())
def test_a_token_is_where_the_running_sum_passes_its_uniform_number(operator, seed, width, has_floors):
    generator = torch.Generator().manual_seed(seed)
    logits = (torch.randn(8, width + 3, generator=generator) * 3)[:, :width]
    logits[:, 1:4200:2], logits[7, 1:4200] = -torch.inf, -torch.inf
    uniforms = torch.rand(8, generator=generator)
    uniforms[:2] = torch.tensor([0.0, 1.0])  # a float64 number below 1 may round to it
    temperatures = torch.tensor([1, 1, 0.3, 2, 0, 1, 1, 1])
    floors = logits.amax(1) - 4 if has_floors else None
    tokens, logprobs = operator(logits, uniforms, temperatures, floors)

    exact = (logits.double() / torch.where(temperatures == 0, 1, temperatures)[:, None]).log_softmax(1)
    weights = exact.exp() * (logits >= floors[:, None]) if has_floors else exact.exp()
    shares, rows = weights / weights.sum(1, keepdim=True), torch.arange(8)
    stops, own = shares.cumsum(1)[rows, tokens], shares[rows, tokens]
    is_inside = (stops - own - 1e-5 <= uniforms) & (uniforms <= stops + 1e-5) & (own > 0)
    assert is_inside[temperatures > 0].all() and tokens[4] == logits[4].argmax()
    torch.testing.assert_close(logprobs.double(), exact[rows, tokens], rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_logit_that_is_not_finite_gives_nan_and_a_token_of_the_vocabulary(operator, temperature):
    logits = torch.zeros(3, 2100)
    logits[0, 2070], logits[1, 3], logits[2] = torch.nan, torch.inf, torch.nan
    tokens, logprobs = operator(logits, torch.full((3,), 0.5), torch.full((3,), temperature), None)
    assert logprobs.isnan().all() and tokens.min() >= 0 and tokens.max() < 2100


@pytest.mark.parametrize("seed", range(6))
def test_top_p_keeps_what_a_sort_would(seed):
    torch.manual_seed(seed)
    logits, top_p = torch.randn(9, 3000) * 2 ** (seed - 2), [0.3, 0.9, 0.97][seed % 3]
    logits[:, :5] = -torch.inf
    ranked, order = logits.double().softmax(1).sort(descending=True)
    expected = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, order, ranked.cumsum(1) - ranked < top_p)
    assert torch.equal(nucleus(logits.log_softmax(1), logits.softmax(1), torch.full((9, 1), top_p)), expected)
