"""Load a job's prompts on all its ranks."""

import itertools
import os
from collections.abc import Callable, Sequence

from megatron_grpo.config.schema import DatasetConfig
from megatron_grpo.data.checking import checked_rows
from megatron_grpo.data.prompts import Prompts
from megatron_grpo.data.spool import Contents, Spool, write_spool
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.launch.job import Job
from megatron_grpo.parallel.world import World

# A source of training prompts with more rows than this is tokenised as it is drawn, but for a sample.
_TOKENISED_ROWS = 20_000


def load_prompts(
    sources: Sequence[DatasetConfig],
    split: str,
    job: Job,
    limit: int,
    tokenizer: Tokenizer,
    world: World,
    notify: Callable[[str], None],
    max_rows: int | None = None,
) -> Prompts:
    """The first rank reads and checks all sources. Prompts of more than `limit` tokens are left out."""
    prompts = Prompts(tokenizer, job.architecture.vocab, job.config, notify)
    # Evaluations may share a folder. Training has it alone, and so replaces what a killed job left.
    owner = "" if job.training else f"-{world.all_gather_object(os.getpid(), int)[0]}"
    for number, dataset in enumerate(sources):
        path, contents = job.logs / f".prompts-{split}-{number}{owner}", None
        if world.rank == 0:
            contents = write_spool(path, itertools.islice(checked_rows(dataset, job.config, split), max_rows))
        spool = Spool(path, world.all_gather_object(contents, Contents | None)[0])
        prompts.add(dataset, spool, limit, split != "train" or spool.contents.rows <= _TOKENISED_ROWS, world)
    return prompts
