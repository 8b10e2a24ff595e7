#!/usr/bin/env bash
# Installs the last commit from a built wheel and from a git URL, each into a new environment outside the checkout,
# and trains a bundled recipe there. Usage: check_install.sh [wheel] [git]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH

for route in ${*:-wheel git}; do
  "$python" -m venv "$route"
  case $route in
    wheel)
      git clone --quiet "$root" source
      wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
      rm -rf source
      package=$(echo "$work"/dist/mindrl-*.whl)
      ;;
    git) package=git+$("$python" -c 'import pathlib, sys; print(pathlib.Path(sys.argv[1]).as_uri())' "$root") ;;
    *) echo "unknown route $route; choose from wheel, git" >&2; exit 2 ;;
  esac
  "$route/bin/pip" install --quiet "torch==${MINDRL_TORCH:-2.13.0}" "$package"
  "$route/bin/pip" check
  "$route/bin/mindrl" plan grpo-math-qwen2.5-7b-4k-1n8g-megatrontp2 > /dev/null
  "$route/bin/mindrl" train quickstart run.steps=2 eval.max_prompts=8 "run.dir=$route/run"
  "$route/bin/mindrl" check "$route/run" 'min(actor/grad_norm) > 0' 'max(token_mult_prob_error) < 1.01'
  "$route/bin/mindrl" report "$route/run"
  echo "ok: the install from $route trains"
  rm -rf "$route"
done
