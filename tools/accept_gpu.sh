#!/usr/bin/env bash
# Accept an installation on a node with one GPU or more. Arguments go to pytest.
# It needs no network. A test that needs more GPUs, vLLM, or a recipe that the card lacks is skipped with the reason.
# Where Transformer Engine is not installed, run tools/fetch_sources.sh first, and its Python layer is rehearsed.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "there is no GPU to accept")'
"$python" -m megatron_grpo doctor || echo "Going on with what is installed."
exec "$python" -m pytest -m gpu -p no:cacheprovider "$@"
