#!/usr/bin/env bash
# Accept an installation on a node with one GPU or more. Arguments go to pytest.
# It needs no network. A test skips only for what the hardware lacks or what is not installed, and fails on any other skip.
# Where Transformer Engine is not installed, run tools/fetch_sources.sh first, and its Python layer is rehearsed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
# The tests start their own ranks, also inside a SLURM job, and must not stop to save near its end.
unset RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT SLURM_STEP_NUM_TASKS SLURM_JOB_END_TIME
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "there is no GPU to accept")'
"$python" -m megatron_grpo doctor || echo "Going on with what is installed."
exec "$python" -m pytest -m gpu -p no:cacheprovider "$@"
