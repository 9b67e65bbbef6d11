#!/usr/bin/env bash
# Run megatron-grpo on all of a batch job's tasks, and requeue the job if the run stops to be resumed.
# Usage, in an sbatch script: launch.sh train CONFIG [--section.key VALUE ...]
#   CONTAINER  unset or empty: no container. A .sif file: Apptainer. Anything else: an image for pyxis.
#   MOUNTS     further folders for a container, as FROM:TO,FROM:TO. The working directory and HF_HOME are there.
set -euo pipefail

# A container has no SLURM commands, so whatever needs them is found out here.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
if [[ $first == "$SLURM_JOB_NODELIST" ]]; then MASTER_ADDR=${MASTER_ADDR:-127.0.0.1}; fi
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')}
export MASTER_ADDR
if [[ -z ${SLURM_JOB_END_TIME:-} ]]; then # SLURM sets it from 23.02 on.
    end=$(SLURM_TIME_FORMAT=%s squeue --noheader --job "$SLURM_JOB_ID" --format %e) || true
    export SLURM_JOB_END_TIME=$end
fi
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

mounts=$PWD:$PWD${MOUNTS:+,$MOUNTS}
if [[ -n ${CONTAINER:-} ]]; then # It may have no home folder, so it is given the hub's cache and the login token.
    token=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
    export HF_HOME=${HF_HOME:-$PWD/runs/huggingface}
    mkdir -p "$HF_HOME"
    mounts+=,$HF_HOME:$HF_HOME
    if [[ -f $token ]]; then
        export HF_TOKEN_PATH=$token
        mounts+=,$token:$token:ro
    fi
    # Triton would call the host's compiler, and packages in a mounted ~/.local would hide the image's torch.
    unset CC CXX
    export PYTHONNOUSERSITE=${PYTHONNOUSERSITE-1}
fi
case ${CONTAINER:-} in
    "") container=() ;;
    *.sif) container=(apptainer exec --nv --bind "$mounts" "$CONTAINER") ;;
    *) container=(--container-image "$CONTAINER" --container-mounts "$mounts" --container-workdir "$PWD" --container-writable) ;;
esac

# scancel and preemption send TERM. The ranks save if there is time, and SLURM decides about requeuing.
terminated=
trap 'terminated=1' TERM
status=0
# The job writes its exit status here. srun's own would be that of a task that was lost, or of a rank that was restarted.
export MEGATRON_GRPO_EXIT_FILE=$PWD/slurm-$SLURM_JOB_ID.status
rm -f "$MEGATRON_GRPO_EXIT_FILE"
# The tasks start their ranks again after a fault, and end each other. SLURM's own killing would hide their exit status.
srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${container[@]}" \
    megatron-grpo "$@" || status=$?
if [[ -s $MEGATRON_GRPO_EXIT_FILE ]]; then status=$(<"$MEGATRON_GRPO_EXIT_FILE"); fi
rm -f "$MEGATRON_GRPO_EXIT_FILE"
if [[ $status == 75 && -z $terminated ]]; then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
