#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" grpo-math-qwen2.5-7b-4k-1n8g-megatrontp2 "$@"
