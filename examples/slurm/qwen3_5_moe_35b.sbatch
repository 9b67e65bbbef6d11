#!/usr/bin/env bash
# Qwen3.5-35B-A3B on 4 nodes of 8 GPUs, in a container through Apptainer. Not run on a GPU.
# From the root of the repository: sbatch examples/slurm/qwen3_5_moe_35b.sbatch [--section.key VALUE ...]
#SBATCH --job-name=qwen3_5_moe_35b
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@1200
#SBATCH --requeue
#SBATCH --open-mode=append

export CONTAINER=${CONTAINER-$PWD/megatron-grpo.sif}
exec examples/slurm/launch.sh train examples/slurm/qwen3_5_moe_35b.yaml "$@"
