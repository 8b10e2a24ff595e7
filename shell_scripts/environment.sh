# Sourced by the other scripts: sets up .venv, or $MINDRL_VENV, once, and puts it on PATH.
# MINDRL_EXTRAS names extras of setup.py to install as well, or sglang. MINDRL_MEGATRON is the release of megatron-core.

MINDRL_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

mindrl_set_up() {
  local venv=${MINDRL_VENV:-$MINDRL_ROOT/.venv} python=${PYTHON:-python3} stamp
  stamp="$MINDRL_ROOT ${MINDRL_MEGATRON:-} $(cksum < "$MINDRL_ROOT/setup.py")"
  [[ $venv == /* ]] || venv=$PWD/$venv

  # An install with any extras serves a script that needs none.
  if [[ ! -x $venv/bin/pip ]] || ! grep -qsxF -- "$stamp" "$venv"/.mindrl-${MINDRL_EXTRAS:-*}; then
    [[ ! -x $venv/bin/pip ]] || python=$venv/bin/python
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "mindrl needs Python 3.10 or newer: set PYTHON")' &&
      "$python" "$MINDRL_ROOT/shell_scripts/install.py" -- "$venv" "${MINDRL_EXTRAS:-}" "$stamp" || return
  fi
  mindrl_venv=$(cd "$venv" && pwd)
  PATH=$mindrl_venv/bin:$PATH
}

mindrl_set_up
