#!/usr/bin/env bash
# A 7B model in FP8 on one node of 8 GPUs, in a container through pyxis. Not run on a GPU.
# From the root of the repository: sbatch examples/slurm/dense_7b.sbatch [--section.key VALUE ...]
# FP8 needs the image's Transformer Engine. With no container, activate your environment and train in bfloat16:
#   CONTAINER= sbatch examples/slurm/dense_7b.sbatch --model.fp8 null \
#       --model.bf16_first_layers 0 --model.bf16_last_layers 0
#SBATCH --job-name=dense_7b
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

export CONTAINER=${CONTAINER-$PWD/megatron-grpo.sqsh}
exec examples/slurm/launch.sh train examples/slurm/dense_7b.yaml "$@"
