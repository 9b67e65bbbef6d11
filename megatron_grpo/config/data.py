"""Settings: prompts for training and for evaluation."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from pydantic import Field

from megatron_grpo.config.base import BelowOne, Count, Natural, NonNegative, Number, Positive, Section, Share


def names_function(path: str) -> bool:
    """Whether it has the form `file.py:name` or `module:name`."""
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[^\W\d]\w*", path))


class CompletionColumns(NamedTuple):
    """Where rows bring their own completions."""

    names: tuple[str, ...] = ()
    conversations: bool = False
    """A completion may have several turns, and a row may be one list of messages with no prompt apart."""


class DatasetConfig(Section):
    """One set of prompts."""

    path: str
    """A prompt file, a data set's folder or hub name, or a function that returns rows, as `file.py:name`."""
    name: str | None = None
    """Label in evaluation, for rows with no `data_source`. Default: the file's name."""
    weight: Positive = 1.0
    """This source's share of the prompts drawn, relative to the others."""
    subset: str | None = None
    """A data set's configuration, such as `main`."""
    split: str | None = None
    """A data set's split. Default: `train`, and `test` for evaluation."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for a function in `path`."""
    prompt_column: str | None = None
    """This source's column with the prompt. Default: its section's `prompt_column`."""
    completion_column: str | None = None
    """This source's column with SFT's completion. Default: its section's `completion_column`."""
    _rows: Iterable[Any] | None = None

    @classmethod
    def from_python(cls, name: str, rows: Iterable[Any]) -> Self:
        """Rows that the caller holds. They travel with the settings, and are not saved with them."""
        dataset = cls(path=f"<{name}>", name=name)
        dataset._rows = rows
        return dataset

    @property
    def rows(self) -> Iterable[Any] | None:
        return self._rows

    @property
    def function(self) -> str | None:
        """`path`, if that names a function and no file."""
        return self.path if names_function(self.path) and not os.path.exists(self.path) else None


class PromptFiles(Section):
    """Where prompts come from."""

    path: str | None = None
    """A prompt file, a data set's folder or hub name, or a function that returns rows, as `file.py:name`."""
    subset: str | None = None
    """A data set's configuration, such as `main`."""
    split: str | None = None
    """A data set's split. Default: `train`, and `test` for evaluation."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for a function in `path`."""
    sources: list[DatasetConfig] = []
    """Several sources, in place of `path`."""

    @property
    def datasets(self) -> list[DatasetConfig]:
        if not self.path:
            return self.sources
        return [DatasetConfig(path=self.path, subset=self.subset, split=self.split, kwargs=self.kwargs)]


class DataConfig(PromptFiles):
    """Training prompts, and how all prompts are read."""

    shuffle: bool = True
    """Draw each pass over a source in a new seeded order."""
    drop_last: bool | None = None
    """With one source, end each pass after its last full batch, as TRL does. Default: with `num_train_epochs`."""
    max_prompt_length: Count | None = None
    """Longer prompts are left out and counted. Default: what the model's context leaves beside a completion."""
    max_rejected_rate: Share = 0.01
    """In a source of over 20,000 rows, those that the template rejects are skipped up to this share."""
    prompt_column: str | None = None
    """The column with the prompt. Default: `prompt`, else `question`, `problem` or Alpaca's `instruction`."""
    completion_column: str | None = None
    """The column that SFT trains on. Default: `completion`, else `messages`, else `output` or `response`."""
    answer_column: str | None = None
    """The column that rewards get as `answer`. Default: `answer`, else verl's ground truth, else `solution`."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    chat: bool | None = None
    """Make text prompts a user's message. Default: yes, but not for a `prompt` column with no `system_prompt`."""
    chat_template: str | None = None
    """A Jinja chat template to use in place of the model's."""
    chat_template_kwargs: dict[str, Any] = {}
    """Extra variables for the chat template."""

    def for_source(self, source: "DatasetConfig | EvalConfig") -> Self:
        """These settings with the names of columns that a source, or the `eval` section, gives for itself."""
        own = source.model_dump(include={"prompt_column", "completion_column"}, exclude_none=True)
        return self.model_copy(update=own)

    @property
    def template_options(self) -> dict[str, Any]:
        return self.chat_template_kwargs | ({"chat_template": self.chat_template} if self.chat_template else {})


class EvalConfig(PromptFiles):
    """Evaluation on held-out prompts. It runs after the last step if there are any."""

    prompt_column: str | None = None
    """The column with the prompt. Default: `data.prompt_column`."""
    completion_column: str | None = None
    """The column with SFT's completion. Default: `data.completion_column`."""
    steps: Count | None = None
    """Also evaluate at this interval of rollout steps."""
    on_start: bool = True
    """Also evaluate before the first step."""
    max_prompts: Count | None = None
    """Use only this many first rows of each source."""
    num_generations: Count = 1
    """Completions for each prompt: the k of avg@k, pass@k and maj@k."""
    temperature: NonNegative | None = None
    """0 is greedy. Default: `rollout.temperature`."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that make up this probability."""
    top_k: Natural = 0
    """Sample from this many likeliest tokens. 0 means all."""
    min_p: BelowOne = 0.0
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    max_completion_length: Count | None = None
    """Default: `rollout.max_completion_length`."""
    reward: str | None = None
    """The reward, or key of a reward's dict, that decides what is right. Default: the main one (docs/data.md)."""
