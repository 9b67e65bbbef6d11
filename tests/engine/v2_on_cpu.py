"""The command line under torchrun, with vLLM's V2 model runner on a CPU. Triton's interpreter runs its kernels."""

import os
import sys
from types import SimpleNamespace

from megatron_grpo import api, cli
from megatron_grpo.runtime.placement import external_placement, prepare_rank


def be_rank():
    from megatron_grpo.compat.megatron_cpu import hide_gpu_libraries
    from megatron_grpo.training import rank

    os.environ.update(TRITON_INTERPRET="1", VLLM_USE_V2_MODEL_RUNNER="1")
    from triton.backends import backends

    backends["cpu"] = SimpleNamespace(driver=None)  # vLLM's CPU build uses Triton only if it has this back end.
    prepare_rank(external_placement())
    hide_gpu_libraries()
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # The interpreter cannot run its kernel for top-k and top-p.
    rank.main(*sys.argv[1:])


if __name__ == "__main__":
    if sys.argv[1] == "train":
        api.RANK_MODULE = "tests.engine.v2_on_cpu"
        sys.exit(cli.main())
    be_rank()
