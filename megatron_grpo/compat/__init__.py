"""Every patch to, and private name of, megatron-core, Transformer Engine and vLLM, each with its reason."""
