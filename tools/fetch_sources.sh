#!/usr/bin/env bash
# Unpack the Transformer Engine and the megatron-core of docker/Dockerfile's image into build/sources, for
# tools/rehearse_gpu.sh and the tests. Both are small wheels of Python source. Nothing is installed.
# Usage: tools/fetch_sources.sh [PYTHON]
set -euo pipefail
python=${1:-python3}
sources=$(cd "$(dirname "$0")/.." && pwd)/build/sources
rm -rf "$sources"
"$python" -m pip --disable-pip-version-check --quiet download --no-deps --only-binary :all: --python-version 3.12 \
    --dest "$sources" transformer-engine==2.17.0 megatron-core==0.19.2
for wheel in "$sources"/*.whl; do
    name=${wheel##*/}
    "$python" -m zipfile --extract "$wheel" "$sources/${name%%-*}"
    rm "$wheel"
done
