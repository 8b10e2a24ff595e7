"""mindrl from Python: two learning rates, and one report about both.

python examples/sweep.py [MODEL]
"""

import sys

import mindrl

if __name__ == "__main__":
    model = {"path": sys.argv[1]} if sys.argv[1:] else {}
    runs = [
        mindrl.train(
            "quickstart",
            model=model,
            actor={"optimizer": {"lr": rate}},
            eval={"max_prompts": 32},
            run={"dir": f"runs/lr-{rate:g}", "steps": 5},
        )
        for rate in (3e-6, 1e-5)
    ]
    print(mindrl.report(*runs, output="runs/sweep"))
