"""Time to a five-step mean reward of 0.7 on sums, without KL, beside TRL."""

from statistics import fmean

from benchmarks.measure import print_table
from benchmarks.workloads import Steps, Workload, arguments

_MOST_STEPS = 40


def _has_reached(steps: Steps) -> bool:
    return len(steps) >= 5 and fmean(step["reward/mean"] for step in steps[-5:]) >= 0.7


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--micro-batch", type=int, default=4, help="TRL's")
    args = parser.parse_args()

    def is_enough(steps: Steps) -> bool:
        return _has_reached(steps) or len(steps) >= _MOST_STEPS

    workload, totals = Workload("sums", args, kl_coef=0.0), [0.0] * 4
    print_table(
        ["seed", *(f"{name}: {what}" for name in ("mindrl", "TRL") for what in ("steps", "s", "from launch"))], []
    )
    for seed in args.seeds:
        runs = workload.mindrl(is_enough, seed=seed), workload.trl(is_enough, args.micro_batch, seed)
        times = [(sum(step["time/step"] for step in run.steps), run.ends[-1]) for run in runs]
        totals = [total + seconds for total, seconds in zip(totals, times[0] + times[1], strict=True)]
        cells = [
            f"{len(run.steps)}{'' if _has_reached(run.steps) else ', not reached'} | {own:.0f} | {whole:.0f}"
            for run, (own, whole) in zip(runs, times, strict=True)
        ]
        print(f"| {seed} | {' | '.join(cells)} |", flush=True)
    print(f"mindrl is {totals[2] / totals[0]:.2f}x sooner in its steps, and {totals[3] / totals[1]:.2f}x from launch")


if __name__ == "__main__":
    main()
