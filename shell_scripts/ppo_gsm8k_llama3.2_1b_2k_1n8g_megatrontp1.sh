#!/usr/bin/env bash
# Arguments are overrides, such as data.train=FILE, or --rehearse.
exec bash "$(dirname "${BASH_SOURCE[0]}")/launch_recipe.sh" ppo-gsm8k-llama3.2-1b-2k-1n8g-megatrontp1 "$@"
