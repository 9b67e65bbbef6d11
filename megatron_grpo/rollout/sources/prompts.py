"""Load a job's prompts on all its ranks."""

import functools
import itertools
import os
from collections.abc import Callable

from megatron_grpo.data.checking import checked_rows
from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.row_store import Contents, RowStore, write_rows
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.launch.job import Job
from megatron_grpo.parallel.world import World

# A dataset of training prompts with more rows than this is tokenised as it is drawn, but for a sample.
_TOKENISED_ROWS = 20_000


def load_prompts(
    split: str, job: Job, limit: int, tokenizer: Tokenizer, world: World, notify: Callable[[str], None]
) -> Prompts:
    """The `train` or `test` prompts of at most `limit` tokens. The first rank reads and checks the datasets."""
    data, held_out, columns = job.config.data, job.config.eval, job.config.completion_columns
    datasets, max_rows = (held_out.datasets, held_out.max_prompts) if split == "test" else (data.datasets, None)
    prompts = Prompts(tokenizer, job.architecture.vocab, data, columns, notify)
    # Evaluations may share a folder. Training has it alone, and so replaces what a killed job left.
    owner = "" if job.training else f"-{world.from_first_rank(os.getpid, int)}"
    for number, dataset in enumerate(datasets if job.training or split == "test" else ()):
        path = job.logs / f".prompts-{split}-{number}{owner}"
        rows = itertools.islice(checked_rows(dataset, data, split, columns), max_rows)
        store = RowStore(path, world.from_first_rank(functools.partial(write_rows, path, rows), Contents))
        prompts.add(dataset, store, limit, split == "test" or len(store) <= _TOKENISED_ROWS, world)
    return prompts
