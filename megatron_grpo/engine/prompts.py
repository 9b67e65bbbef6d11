"""From a row of the data to the group that answers it in a single turn."""

from typing import Any

import numpy as np

from megatron_grpo.data.images import references, row_images
from megatron_grpo.data.rows import Row
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.records import NO_IDS, Group, Image


class PromptEncoder:
    """Remembers the last prompt. Members of a split group and continuations come one by one, each with the same row."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._key: Any = None
        self._ids = NO_IDS
        self._images: list[Image] = []

    def new_group(self, row: Row) -> Group:
        """A group with the row's prompt and images, and no completions."""
        key = (row["prompt"], references(row))
        if key != self._key:
            ids, self._images = self._tokenizer.encode_with_images(row["prompt"], row_images(row))
            self._ids = np.array(ids, np.int32)
            self._key = key
        return Group(0, self._ids, [], images=list(self._images))
