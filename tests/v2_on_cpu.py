"""The command line of one rank, with vLLM's V2 model runner on a CPU. Triton's interpreter runs its kernels."""

import os
import sys
from types import SimpleNamespace

from megatron_grpo.cli import main

if __name__ == "__main__":
    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)  # vLLM's CPU build uses Triton only if it has this back end.
    sys.exit(main())
