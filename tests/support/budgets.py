"""Runs on a forked rank of a double, and counts what its device is asked to do."""

from collections import Counter, defaultdict
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from checkpoint_convert.model_config import parse_model_config
from mindrl.algorithms.names import POLICY_LOSSES
from mindrl.algorithms.objectives import PolicyObjective
from mindrl.config.schema import Algorithm, RoleConfig
from mindrl.data.sample import Sample
from mindrl.models import inference
from mindrl.protocol.requests import Request, SamplingSettings
from mindrl.protocol.sampler import NATIVE_SAMPLER
from mindrl.protocol.specs import EngineSpec, NativeSamplerSpec
from mindrl.user_code import find_function
from tests.support import device_doubles, ledger

# The weights are 0, so every token is as likely as any other, and lengths are geometric with this mean.
VOCAB = 514
PROMPT = 100
_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
}


def _add_actor(worker, dtype, role=None, **fields):
    model = parse_model_config({**_QWEN3, **fields})
    worker.add_engine("actor", EngineSpec(role or RoleConfig(), model, None, dtype, role is not None, 1.0))
    return worker.engines["actor"]


def _replica(worker, dtype, graphs, **fields):
    _add_actor(worker, dtype, **fields)
    worker.add_native_sampler("actor", NativeSamplerSpec(128, 2**17, 4096, PROMPT + 2048, True, graphs))
    return worker.engines[NATIVE_SAMPLER].replica


def _requests(groups, samples, budget, stop_ids=(), seed=0):
    prompts, settings = (
        np.random.default_rng(seed).integers(0, VOCAB, (groups, PROMPT)),
        SamplingSettings(budget, frozenset(stop_ids)),
    )
    prompts[:, 0] = np.arange(groups)
    return [Request(group, prompts[group], samples, settings, (seed, group), budget) for group in range(groups)]


def _short(requests):
    """Triton's interpreter is slow on each token of a prompt."""
    return [replace(one, prompt_ids=one.prompt_ids[:4]) for one in requests]


def _counted(work):
    ledger.LAUNCHES.clear()
    ledger.WAITS.clear()
    with torch.no_grad(), ledger.CountingAten():
        work()
    return +ledger.LAUNCHES, list(ledger.WAITS)


def launches_of_a_pass(worker, dtype, layers, fields=(), layer_type=None):
    """(launches, waits) of a decoding pass, without the launches of its MoE blocks."""
    fields = dict(fields, layer_types=[layer_type] * layers) if layer_type else dict(fields)
    replica = _replica(worker, dtype, graphs=False, num_hidden_layers=layers, **fields)
    experts = inference._local_experts

    def uncounted(*arguments):
        with ledger.inside_a_kernel(), mock.patch.object(ledger, "LAUNCHES", Counter()):
            return experts(*arguments)

    with worker.engines["actor"].for_sampling(), mock.patch.object(inference, "_local_experts", uncounted):
        replica.submit(_short(_requests(2, 2, budget=2)))
        replica.step()
        sequences = replica.scheduler.next_decode(1)
        return _counted(lambda: replica.runner.decode(sequences))


def steps_of_a_replica(worker, dtype, budget):
    """(launches, waits) of each step, in the second of two rounds."""
    replica = _replica(worker, dtype, graphs=True, num_hidden_layers=1)
    for seed in range(2):
        replica.submit(_short(_requests(1, 2, budget, seed=seed)))
        steps = []
        while replica.is_busy:
            steps.append(_counted(replica.step))
    return steps


def keys_that_triton_loads(worker):
    """By key head, in one pass over two groups of three rows, which have drawn one token each."""
    from triton.runtime.interpreter import InterpreterBuilder

    replica = _replica(worker, "float16", graphs=False, num_hidden_layers=1)
    replica.submit(_requests(2, 3, budget=2))
    replica.step()
    (keys, _), loaded, load = replica.cache.layers[1], [], InterpreterBuilder.create_masked_load

    def counting(self, pointers, mask, *args, **kwargs):
        offsets = pointers.data.astype(np.int64) - keys.data_ptr()
        loaded.append(int((mask.data & (offsets >= 0) & (offsets < keys.nbytes)).sum()))
        return load(self, pointers, mask, *args, **kwargs)

    InterpreterBuilder.create_masked_load = counting
    replica.step()
    InterpreterBuilder.create_masked_load = load
    return sum(loaded) / keys[0, 0].numel()


def _follow_reads_instead_of_triton(device):
    """Interpreted, a long tail would take hours. `keys_that_triton_loads` ties the kernel to these tables."""

    def count(reads, positions):
        first_row, rows, start, stop, _ = reads.T
        ledger.KEYS_READ.append(
            ((torch.minimum(stop, positions[first_row] + 1) - start).clamp(0) * (rows > 0)).tolist()
        )

    def attend(query, keys, values, batch, scale, latent_query):
        reads = batch.reads_within(None)
        ledger.launch("reads", count, torch.cat([reads.shared, reads.own]), batch.positions)
        return torch.zeros_like(query)

    device.kernels = {"paged_attention": device.kernels["paged_attention"]._replace(run=attend)}


def long_tail(worker, dtype):
    """Two steps of 16 prompts x 8 samples, of up to 2,048 tokens. The second is cut short, and meets the same sizes."""
    shares_reads = isinstance(worker.device, device_doubles.DoubleCuda)
    if shares_reads:
        _follow_reads_instead_of_triton(worker.device)
    small = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
    replica, found = _replica(worker, dtype, graphs=True, **small), Counter()
    page, decode, lengths = replica.pool.page_size, replica.runner.decode, []

    def watched(sequences):
        launch = decode(sequences)
        # The passes that have just been queued are the last ones to have read: a capture makes others before them.
        found["keys read"] += sum(map(sum, ledger.KEYS_READ[-max(launch.passes) :]))
        by_group = defaultdict(list)
        for sequence, passes in zip(launch.sequences, launch.passes, strict=True):
            by_group[sequence.request.group].append(passes)
        found["prompt keys due"] += PROMPT * sum(map(max if shares_reads else sum, by_group.values()))
        running = replica.scheduler.running
        distinct = len({one.request.group for one in running}) * -(-PROMPT // page)
        distinct += sum(-(-(one.computed - PROMPT) // page) for one in running)
        found["most spare pages a sequence"] = max(
            found["most spare pages a sequence"], (replica.pool.held - distinct) / len(running)
        )
        ledger.KEYS_READ.clear()
        return launch

    replica.runner.decode = watched
    replica.submit(_requests(16, 8, 2048, stop_ids=[0]))
    while replica.is_busy:
        replica.step()
    lengths = np.array([len(response.ids) for response in replica.finished])
    # The pass that draws token n + 1 attends to n tokens of the response.
    found.update({"response keys alive": int((lengths * (lengths - 1) // 2).sum()), "mean length": lengths.mean()})
    found["captures"] = device_doubles.KERNEL_CALLS.pop("capture")

    replica.runner.decode = decode
    replica.sleep()
    replica.submit(_requests(16, 8, 2048, stop_ids=range(20), seed=1))
    while replica.is_busy:
        replica.step()
    found["later captures"] = device_doubles.KERNEL_CALLS["capture"]
    return found


def _samples(count):
    """A group whose responses begin alike."""
    prompt, random = np.arange(9, dtype=np.int32), np.random.default_rng(count)
    columns = {"advantages": 1.0, "weights": 0.1, "reference_logprobs": -6.0, "sampler_logprobs": -6.0}
    return [
        Sample(0, prompt, random.integers(0, 2, 3 + count + row).astype(np.int32), columns=columns) for row in range(4)
    ]


def costs_of_updates(worker, dtype, role, counts, fields=()):
    """(launches, waits) of an update of each number of micro-batches; and the waits of scoring as many."""
    layers = role.parallel.pp * role.parallel.vpp
    engine = _add_actor(worker, dtype, role, num_hidden_layers=layers, tie_word_embeddings=True, **dict(fields))
    algorithm = Algorithm(
        policy_loss="gspo", entropy_coef=0.1, importance={"correction": "truncate", "level": "sequence"}
    )
    objective, found = PolicyObjective(algorithm, find_function("", "gspo", POLICY_LOSSES), 0.1), []
    for count in (counts[0], *counts):  # Megatron overlaps its reductions from the second update on
        batches = [_samples(index) for index in range(count)]
        ledger.WAITS.clear()
        with _RoundedGradients(engine.network) as watch:
            engine.update(batches, objective, list(batches[0][0].columns), 0.0)
        waits = list(ledger.WAITS)
        found.append((watch.rounded, waits, _counted(lambda batches=batches: engine.score(batches))[1]))
    return found[1:]


class _RoundedGradients(ledger.CountingAten):
    """Notes each half-precision tensor of a weight matrix's shape that is added to an fp32 one."""

    def __init__(self, network):
        super().__init__()
        self.shapes, self.rounded = {tensor.shape for _, tensor in network.all_tensors() if tensor.dim() == 2}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if (
            func is torch.ops.aten.add_.Tensor
            and torch.is_tensor(args[1])
            and args[1].shape in self.shapes
            and args[1].dtype != args[0].dtype
        ):
            self.rounded.append(tuple(args[1].shape))
        return super().__torch_dispatch__(func, types, args, kwargs)
