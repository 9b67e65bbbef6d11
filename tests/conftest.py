import os
from pathlib import Path

import forked
import pytest
import torch
from hypothesis import settings

from megatron_grpo.parallel import launch
from megatron_grpo.parallel.environment import disable_telemetry

disable_telemetry()
os.environ.update(VLLM_HOST_IP="127.0.0.1", OMP_NUM_THREADS="1")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="run the tests marked gpu on the CPU")


def pytest_collection_modifyitems(config, items):
    on_gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("gpu") and not (on_gpu or config.getoption("--rehearse-gpu")):
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))
        elif on_gpu and not item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="this test needs the CPU installation of tools/install.sh"))


@pytest.fixture(scope="session", autouse=True)
def forked_ranks():
    with pytest.MonkeyPatch.context() as patch:
        if not torch.cuda.is_available():  # CUDA does not survive a fork.
            patch.setattr(launch, "ProcessGroup", forked.Group)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small random Llama with tied embeddings."""
    from support import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    """The same with an output layer of its own, Llama 3's rotary scaling, and weights in several files."""
    from support import make_model

    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return make_model(tmp_path_factory.mktemp("untied"), "200KB", tie_word_embeddings=False, rope_parameters=rope)


@pytest.fixture(scope="session", params=["mistral", "qwen2", "qwen3"])
def family(request, tmp_path_factory):
    """A model of each further family."""
    from support import make_model

    # vLLM's Qwen2 takes the heads' width to be the hidden size over their number.
    shape = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 128, "initializer_range": 0.07}
    return make_model(tmp_path_factory.mktemp(request.param), family=request.param, **shape)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    from support import make_model

    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True}
    return make_model(tmp_path_factory.mktemp("moe"), family="qwen3_moe", tie_word_embeddings=False, **experts)


@pytest.fixture(scope="session")
def shared():
    """Public data and recorded reference runs, which are kept beside the repository."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no folder of public data beside the repository")
    return folder
