"""Read and load data files as a run does, in one process."""

import copy
from types import SimpleNamespace

from megatron_grpo.config.data import DataConfig, DatasetConfig
from megatron_grpo.data.row_store import read_rows
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.sources.setup import load_prompts
from tests.support.runs import VOCAB, make_config


def rows_of(path, **settings):
    return list(read_rows(DatasetConfig(path=str(path)), DataConfig(**settings), "train"))


def user(text):
    """A prompt of one message."""
    return [{"role": "user", "content": text}]


def load(folder, model, sources, limit, notices, calls=None):
    """A run's training prompts. Its notices are added to `notices`, and each prompt that it tokenises to `calls`."""
    config = make_config().changed("data", sources=sources)
    architecture = SimpleNamespace(vocab=VOCAB, multimodal=False)
    job = SimpleNamespace(config=config, architecture=architecture, logs=folder, training=True)
    real = load_tokenizer(model, {})

    def encode(prompt):
        if calls is not None:
            calls.append(prompt)
        return real.encode(prompt)

    tokenizer = copy.copy(real)
    tokenizer.encode = encode
    return load_prompts(job, limit, tokenizer, World(0, 1, None, None, None), notices.append)[0]
