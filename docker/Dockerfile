# megatron-grpo on NVIDIA's PyTorch image, whose torch, torchvision, Transformer Engine and Apex are kept.
# From the repository's root: docker build -f docker/Dockerfile -t megatron-grpo .
FROM nvcr.io/nvidia/pytorch:26.07-py3
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /opt/megatron-grpo

# The sandbox of the reward `code`.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends bubblewrap && rm -rf /var/lib/apt/lists/*

# The base's own pins cover hundreds of packages and clash with vLLM's. These cover what must not change.
ENV PIP_CONSTRAINT=/opt/base/constraints.txt PIP_NO_CACHE_DIR=1
COPY docker/keep_base.py /opt/base/
RUN python /opt/base/keep_base.py record torch torchvision transformer_engine apex

# vLLM's wheel asks for PyPI's torch, but its kernels use only torch's stable ABI.
# Its FlashAttention-3 has no backward pass, so training takes PyTorch's build, which uses that ABI too.
RUN pip install --no-deps vllm==0.32.0 \
    && pip install --no-deps --index-url https://download.pytorch.org/whl/cu130 flash-attn-3==3.0.0 \
    && python /opt/base/keep_base.py requirements vllm > /opt/base/vllm.txt \
    && pip install --requirement /opt/base/vllm.txt

# Else each node would compile FlashInfer's kernels. This is `vllm download-kernels`, whose command line needs a GPU.
RUN python -c "from vllm.entrypoints.cli import download_kernels as d; exit(d._download_flashinfer_kernels(False))"

COPY . .
# hadolint ignore=DL3013
RUN pip install ".[test]" fla-core==0.6.2

# A build has no GPU driver. CUDA's stub library lets the extensions load.
RUN mkdir /tmp/stubs && ln -s /usr/local/cuda/lib64/stubs/libcuda.so /tmp/stubs/libcuda.so.1 \
    && LD_LIBRARY_PATH="${LD_LIBRARY_PATH}:/tmp/stubs" python /opt/base/keep_base.py check \
        torch torchvision transformer_engine.pytorch apex.optimizers amp_C fused_weight_gradient_mlp_cuda \
        flash_attn_3._C vllm._C_stable_libtorch vllm.v1.engine.llm_engine megatron.core megatron_grpo \
    && rm -r /tmp/stubs

CMD ["megatron-grpo", "doctor"]
