"""The accelerator benchmark's tables."""

from statistics import fmean
from typing import Any, NamedTuple

from benchmarks.measure import print_table
from benchmarks.roofline import Ceilings, Limit
from benchmarks.synthetic import Size

Rows = list[dict[str, Any]]
_TIMES = {"sampling": "time/rollout", "reference": "time/score", "update": "time/update", "step": "time/step"}
_KERNELS_SHOWN = 8


class Results(NamedTuple):
    """The lines of each run, by model and workload."""

    mindrl: dict[tuple[str, str], Rows]
    vllm: dict[tuple[str, str], Rows]
    trl: dict[tuple[str, str], Rows]
    troubles: list[str]
    trl_has_vllm: bool


def _counted(rows: Rows) -> Rows:
    return [row for row in rows if "response/length" in row][1:]


def _mean(steps: Rows, key: str) -> float:
    return fmean(step[key] for step in steps)


def _print_phases(steps: Rows, trl: Rows, ceilings: Ceilings) -> None:
    table = []
    for phase, key in _TIMES.items():
        own = [Limit(*limit) for step in steps for name, limit in step["limits"].items() if phase in (name, "step")]
        flops, least = (sum(values) / len(steps) for values in zip(*own, strict=True))
        seconds = _mean(steps, key)
        row = [
            phase,
            f"{seconds:.3g}",
            f"{least:.3g}",
            seconds / least,
            f"{flops / seconds / ceilings.flops_per_second:.1%}",
        ]
        table.append(row + ([f"{_mean(trl, key):.3g}", _mean(trl, key) / seconds] if trl else []))
    header = ["phase", "seconds", "roofline, s", "in rooflines", "MFU"]
    print_table(header + (["TRL, s", "our speed over TRL's"] if trl else []), table)


def _tokens_per_second(steps: Rows, samples: int) -> float:
    return samples * _mean(steps, "response/length") / _mean(steps, "time/rollout")


def _print_kernels(rows: Rows) -> None:
    for phase, kernels in rows[-1].get("kernels", {}).items():
        total = sum(seconds for _, _, seconds in kernels)
        print(f"\ntop kernels of {phase}, of {total:.3g} s in {sum(calls for _, calls, _ in kernels)} calls\n")
        shown = kernels[:_KERNELS_SHOWN]
        print_table(
            ["kernel", "calls", "share"], [[name[:80], calls, f"{own / total:.1%}"] for name, calls, own in shown]
        )


def print_report(results: Results, size: Size) -> None:
    for case, rows in sorted(results.mindrl.items()):
        if not (steps := _counted(rows)):
            continue
        workload, last, ceilings = size.workloads[case[1]], steps[-1], Ceilings(*steps[0]["ceilings"])
        trl, vllm = (_counted(peer.get(case, [])) for peer in (results.trl, results.vllm))
        print(f"\n## {', '.join(case)}: {workload.prompts} x {workload.samples}, prompts of {workload.prompt_tokens}\n")
        print(
            f"{last['device']}: {ceilings.flops_per_second / 1e12:.3g} TFLOP/s and "
            f"{ceilings.bytes_per_second / 1e12:.3g} TB/s. "
            f"Responses have {_mean(steps, 'response/length'):.0f} tokens; "
            f"token_mult_prob_error is {last['token_mult_prob_error']:.4f}.\n"
        )
        _print_phases(steps, trl, ceilings)
        if trl:
            print(f"\nTRL samples with {'vLLM, colocated' if results.trl_has_vllm else 'transformers'}.")
            print("Its sampling includes any weight sync, and its reference keeps float32 weights.")
        ours = _tokens_per_second(steps, workload.prompts * workload.samples)
        print(f"\nsampling: {ours:.0f} tokens/s")
        if vllm:
            theirs = _tokens_per_second(vllm, workload.prompts * workload.samples)
            print(f"vLLM: {theirs:.0f} tokens/s; ours is {ours / theirs:.2f}x that")
        for name, own in (("mindrl", steps), ("TRL", trl)):
            if own and "perf/peak_memory_mb" in own[-1]:
                print(f"peak memory of {name}: {own[-1]['perf/peak_memory_mb'] / 1024:.2f} GiB")
        for notice in last["notices"]:
            print(f"note: {notice}")
        _print_kernels(rows)
    print("\nMFU is of the measured matmul rate. On an accelerator, mindrl sizes its cache and batches to fill memory.")
    for trouble in results.troubles:
        print(f"\n{trouble}")
