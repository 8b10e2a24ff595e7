"""python ray_gpt.py --config-dir=DIR --config-name=NAME [key=value ...]"""

from mindrl.cli import hydra_main

if __name__ == "__main__":
    raise SystemExit(hydra_main())
