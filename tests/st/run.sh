#!/usr/bin/env bash
# Runs every system test, or those whose names contain an argument, and goes on after a failure.
set -uo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")"
logs=$(mktemp -d)
ran=0 failed=0
for script in shell_scripts/*.sh; do
  name=$(basename "$script" .sh)
  if (($#)) && ! grep -qFf <(printf '%s\n' "$@") <<< "$name"; then
    continue
  fi
  ((++ran))
  SECONDS=0
  if bash "$script" > "$logs/$name.log" 2>&1; then
    echo "ok      $name (${SECONDS} s)"
  else
    ((++failed))
    echo "FAIL    $name; its last lines, of $logs/$name.log:"
    tail -n 8 "$logs/$name.log" | cut -c1-300 | sed 's/^/        /'
  fi
done
echo "$ran system test(s) ran, and $failed failed"
((failed)) || rm -r "$logs"
((ran && !failed))
