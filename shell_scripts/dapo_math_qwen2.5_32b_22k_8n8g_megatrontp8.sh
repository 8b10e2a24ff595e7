#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" dapo-math-qwen2.5-32b-22k-8n8g-megatrontp8 "$@"
