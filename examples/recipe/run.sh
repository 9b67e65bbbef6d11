#!/usr/bin/env bash
# SFT, then GRPO with LoRA on its result, then an evaluation: the quick start's sums, on two CPU cores.
# From the root of the repository: examples/recipe/run.sh
set -euo pipefail
task=examples/quickstart/config.yaml
megatron-grpo train examples/recipe/sft.yaml
megatron-grpo train "$task" --model.path runs/recipe/sft/hf --output_dir runs/recipe/grpo --max_steps 4 \
    --lora.r 8 --lora.lora_alpha 32 --optimizer.learning_rate 2e-4 --eval.path null
megatron-grpo eval "$task" --model.path runs/recipe/grpo/hf --output_dir runs/recipe/grpo
