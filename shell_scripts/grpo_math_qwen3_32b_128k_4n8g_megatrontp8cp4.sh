#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" grpo-math-qwen3-32b-128k-4n8g-megatrontp8cp4 "$@"
