#!/usr/bin/env bash
# DAPO on a 32B model, on 16 nodes of 8 GPUs, in a container through pyxis. Not run on a GPU.
# From the root of the repository: sbatch examples/slurm/dapo_32b.sbatch [--section.key VALUE ...]
#SBATCH --job-name=dapo_32b
#SBATCH --nodes=16
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append

export CONTAINER=${CONTAINER-$PWD/megatron-grpo.sqsh}
exec examples/slurm/launch.sh train examples/slurm/dapo_32b.yaml "$@"
