# Sourced by the other scripts: sets up .venv, or $MINDRL_VENV, once, and puts it on PATH.
# MINDRL_EXTRAS names extras of setup.py to install as well. MINDRL_MEGATRON is the release of megatron-core.

MINDRL_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

mindrl_set_up() {
  local venv=${MINDRL_VENV:-$MINDRL_ROOT/.venv} python=${PYTHON:-python3}
  local has_torch='import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'
  local stamp wanted
  stamp=$venv/.mindrl-${MINDRL_EXTRAS:-base}
  wanted="$MINDRL_ROOT ${MINDRL_MEGATRON:-} $(cksum < "$MINDRL_ROOT/setup.py")"

  if [[ ! -x $venv/bin/pip ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "mindrl needs Python 3.10 or newer: set PYTHON")'
    echo "Creating $venv" >&2
    "$python" -m venv "$venv"
    if "$python" -c "$has_torch"; then
      # Your own torch, perhaps built for your accelerator, is used where it is and never replaced.
      "$python" -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])' \
        > "$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/own_torch.pth"
    fi
  fi

  # An install with any extras serves a script that needs none.
  if ! grep -qsxF -- "$wanted" "$venv"/.mindrl-${MINDRL_EXTRAS:-*}; then
    echo "Installing mindrl into $venv (a few minutes, once)" >&2
    local torch=torch==2.13.0 megatron=megatron-core==${MINDRL_MEGATRON:-0.16.1}
    [[ ${MINDRL_EXTRAS:-} == *ascend* ]] && torch=torch==2.10.0
    if "$venv/bin/python" -c "$has_torch"; then
      torch=torch==$("$venv/bin/python" -c 'import importlib.metadata as m; print(m.version("torch"))')
    fi
    if ! "$venv/bin/python" -m pip install "$torch" "$megatron" --editable "$MINDRL_ROOT${MINDRL_EXTRAS:+[$MINDRL_EXTRAS]}" \
      > "$venv/install.log" 2>&1; then
      tail -n 20 "$venv/install.log" >&2
      echo "The install failed; all of it is in $venv/install.log" >&2
      return 1
    fi
    echo "$wanted" > "$stamp"
  fi
  PATH=$(cd "$venv/bin" && pwd):$PATH
}

mindrl_set_up
