"""The engines' expert parallelism, with data-parallel attention."""

import pytest
from support import live_settings

from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError
from megatron_grpo.launch.job import prepare_job


def layout(ranks, tensor, expert):
    rollout = {"vllm_tensor_parallel_size": tensor, "vllm_expert_parallel_size": expert}
    return {"parallel": {"data": ranks}, "rollout": rollout}


@pytest.mark.parametrize(
    ("family", "ranks", "tensor", "expert", "message"),
    [
        ("mistral", 2, 1, 2, "is 2, but the model has no experts"),
        ("qwen3_moe", 3, 1, 3, r"is 3, which does not divide the model's \d+ experts"),
        ("qwen3_moe", 6, 1, 4, "is 4, which does not divide the job's 6 ranks"),
        ("qwen3_moe", 4, 4, 2, "use a multiple of rollout.vllm_tensor_parallel_size, 4"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(family, ranks, tensor, expert, message, tmp_path, models):
    with pytest.raises(InputError, match=message):
        prepare_job(load_config(live_settings(tmp_path, models(family), **layout(ranks, tensor, expert))))
