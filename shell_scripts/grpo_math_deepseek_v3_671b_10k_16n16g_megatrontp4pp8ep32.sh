#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" grpo-math-deepseek-v3-671b-10k-16n16g-megatrontp4pp8ep32 "$@"
