"""torch-npu's operators on CPU, written from their documentation. Each asserts its documented limits."""

import functools
from collections import Counter

import torch
import torch.distributed as dist

HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
CALLS = Counter()
# Process groups by the name of their communicator.
COMMUNICATORS = {}
# Lets the operators of half precision take small fp32 tensors, so that their results can be compared closely.
lenient = False


def counted(operator):
    @functools.wraps(operator)
    def call(*args, **kwargs):
        CALLS[operator.__name__] += 1
        return operator(*args, **kwargs)

    return call


@counted
def npu_rms_norm(x, gamma, /, epsilon=1e-6):
    assert 2 <= x.dim() <= 8 and x.shape[-gamma.dim() :] == gamma.shape
    assert x.dtype in FLOATS and gamma.dtype in (x.dtype, torch.float32)
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


@counted
def npu_swiglu(x, /, dim=-1):
    assert 1 <= x.dim() <= 8 and x.shape[dim] % 2 == 0 and x.dtype in FLOATS and x.numel() and x.is_contiguous()
    first, second = x.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(x.dtype)


@counted
def npu_rotary_mul(x, r1, r2, /, rotary_mode="half"):
    length, batch, heads, size = x.shape
    assert rotary_mode == "half" and size % 2 == 0 and size < 896 and batch < 1000 and heads < 1000
    assert x.dtype in FLOATS and x.dtype == r1.dtype == r2.dtype and r1.shape == r2.shape
    assert r1.shape in ((length, 1, 1, size), (length, batch, 1, size), x.shape)
    assert r1.abs().max() <= 1 and r2.abs().max() <= 1
    first, second = x.float().chunk(2, -1)
    return (x.float() * r1 + torch.cat([-second, first], -1) * r2).to(x.dtype)


def attend_by_sequence(query, key, value, query_ends, key_ends, scale, causal):
    """Causal from the bottom right."""
    outputs, repeats = [], query.shape[1] // key.shape[1]
    sequences = (
        tensor.tensor_split(ends[:-1]) for tensor, ends in ((query, query_ends), (key, key_ends), (value, key_ends))
    )
    for q, k, v in zip(*sequences, strict=True):
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float().repeat_interleave(repeats, 1)) * scale
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1 + len(k) - len(q)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float().repeat_interleave(repeats, 1)))
    return torch.cat(outputs).to(query.dtype)


@counted
def npu_fusion_attention(
    query, key, value, /, head_num, input_layout, *, atten_mask=None, scale=1.0, sparse_mode=0, **lengths
):
    query_ends, key_ends = lengths.pop("actual_seq_qlen"), lengths.pop("actual_seq_kvlen")
    assert not lengths and input_layout == "TND" and head_num == query.shape[1] <= 256 and head_num % key.shape[1] == 0
    assert query.dtype == key.dtype == value.dtype and query.dtype in FLOATS
    assert query.shape[2] == key.shape[2] <= 768 and key.shape == value.shape
    assert type(query_ends) is type(key_ends) is list and len(query_ends) == len(key_ends) <= 1024 and query_ends[0] > 0
    assert (query_ends[-1], key_ends[-1]) == (len(query), len(key)) and len(key) <= 2**20
    if atten_mask is not None:
        assert sparse_mode == 3 and atten_mask.dtype == torch.bool and atten_mask.shape == (2048, 2048)
        assert torch.equal(atten_mask[:64, :64], torch.ones_like(atten_mask[:64, :64]).triu(1))
    output = attend_by_sequence(query, key, value, query_ends, key_ends, scale, causal=atten_mask is not None)
    return output, *[query.new_empty(0)] * 3, 0, 0, 0


@counted
@torch.no_grad()  # it has no autograd formula
def npu_grouped_matmul(x, weight, /, *, group_list=None, split_item=0, group_type=None, group_list_type=0):
    (left,), (right,) = x, weight
    assert split_item in (2, 3) and group_list.dtype == torch.int64 and 1 <= len(group_list) <= 1024
    assert left.dim() == 2 and left.dtype == right.dtype and left.dtype in FLOATS and group_list.device == left.device
    ends = (group_list if group_list_type == 0 else group_list.cumsum(0)).tolist()
    if group_type == 0:
        assert left.is_contiguous() and len(right) == len(ends) and ends[-1] == len(left) and max(right.shape) < 65536
        assert right.is_contiguous() or right.mT.is_contiguous()
        return [torch.cat([run @ matrix for run, matrix in zip(left.tensor_split(ends[:-1]), right, strict=True)])]
    assert group_type == 2 and left.T.is_contiguous() and right.is_contiguous() and ends[-1] == len(right)
    pairs = zip(left.tensor_split(ends[:-1], 1), right.tensor_split(ends[:-1]), strict=True)
    # Nothing is promised of an empty group.
    return [torch.stack([a @ b if len(b) else torch.full_like(a @ b, torch.nan) for a, b in pairs])]


@counted
def npu_moe_token_permute(tokens, indices, /):
    assert (lenient or tokens.dtype == torch.bfloat16) and tokens.dim() == 2 and indices.dtype == torch.int64
    assert len(indices) == len(tokens) > 0 and indices.shape[1] <= 512 and indices.min() >= 0
    order = indices.flatten().argsort(stable=True)
    return tokens[order // indices.shape[1]], order.argsort().int()


@counted
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, /):
    assert (lenient or permuted_tokens.dtype == torch.bfloat16) and probs.dtype == permuted_tokens.dtype
    assert sorted_indices.dtype == torch.int32 and sorted_indices.shape == (len(permuted_tokens),)
    copies = permuted_tokens[sorted_indices.long()].unflatten(0, probs.shape)
    return (copies.float() * probs[..., None]).sum(1).to(probs.dtype)


def _mc2_group(x1, x2, hcom, world_size):
    assert lenient or (x1.dtype in HALF and 256 <= x1.shape[1] < 65535)
    assert x1.dim() == x2.dim() == 2 and x1.dtype == x2.dtype and x1.is_contiguous()
    assert x2.is_contiguous() or x2.T.is_contiguous()
    assert world_size in (2, 4, 8) and world_size == COMMUNICATORS[hcom].size()
    return COMMUNICATORS[hcom]


@counted
@torch.no_grad()
def npu_all_gather_base_mm(x1, x2, /, hcom, world_size):
    parts = [torch.empty_like(x1) for _ in range(world_size)]
    dist.all_gather(parts, x1, _mc2_group(x1, x2, hcom, world_size))
    return torch.cat(parts) @ x2, torch.cat(parts)


@counted
@torch.no_grad()
def npu_mm_reduce_scatter_base(x1, x2, /, hcom, world_size):
    group, total = _mc2_group(x1, x2, hcom, world_size), x1 @ x2
    assert len(x1) % world_size == 0
    dist.all_reduce(total, group=group)
    return total.chunk(world_size)[group.rank()].clone()


OPERATORS = {name: operator for name, operator in dict(vars()).items() if name.startswith("npu_")}
