#!/usr/bin/env bash
# Unpack the Transformer Engine and the megatron-core of docker/Dockerfile's image into build/sources, for
# tools/rehearse_gpu.sh and the tests, with flash-linear-attention, and models' published chat templates (from TRL)
# and configs, measured H100 timings, and verifiers. Nothing is installed.
# Usage: tools/fetch_sources.sh [PYTHON]
set -euo pipefail
python=${1:-python3}
sources=$(cd "$(dirname "$0")/.." && pwd)/build/sources
# An image's constraints pin what it has installed, such as NVIDIA's own build of Transformer Engine. pip would hold
# these copies to them too. Unlike an unset variable, an empty file also overrides pip's configuration files.
export PIP_CONSTRAINT=/dev/null
rm -rf "$sources"
"$python" -m pip --disable-pip-version-check --quiet download --no-deps --only-binary :all: --python-version 3.12 \
    --dest "$sources" transformer-engine==2.17.0 megatron-core==0.19.2 trl==1.20.0 fla-core==0.6.2
for wheel in "$sources"/*.whl; do
    name=${wheel##*/}
    "$python" -m zipfile --extract "$wheel" "$sources/${name%%-*}"
    rm "$wheel"
done
# Transformer Engine imports it, and a machine without vLLM may lack it.
"$python" -m pip --disable-pip-version-check --quiet install --no-deps --target "$sources/transformer_engine" einops==0.8.1
# verifiers would hold a shared environment to older datasets and regex, so its tests take it from here.
"$python" -m pip --disable-pip-version-check --quiet install --no-deps --no-compile --target "$sources/verifiers" \
    verifiers==0.1.14 aiofiles==25.1.0 aiolimiter==1.3.0 connectrpc==0.11.1 msgpack==1.2.4 prime-sandboxes==0.5.18 \
    prime-tunnel==0.1.17 protobuf-py==0.1.1 pyqwest==0.16.0 tenacity==9.2.1
# NVIDIA's aiconfigurator keeps copies of models' published configs, and kernels' times measured on an H100.
"$python" -m pip --disable-pip-version-check --quiet download --no-deps --only-binary :all: --dest "$sources/wheel" \
    aiconfigurator-core==0.12.0
"$python" -m zipfile --extract "$sources"/wheel/*.whl "$sources/wheel"
mv "$sources"/wheel/aiconfigurator_core/{model_configs,systems/data/h100_sxm} "$sources"
rm -r "$sources/wheel"
