#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" grpo-math-qwen3-30b-a3b-10k-2n8g-megatrontp2ep8 "$@"
