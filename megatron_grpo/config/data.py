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
    """How to read rows that bring their own completions, as supervised and preference data do."""

    names: tuple[str, ...] = ()
    """The columns that hold a row's completions, the best first. There are none where the model generates them."""
    conversations: bool = False
    """A completion may have several turns, and a row may be one list of messages with no prompt apart."""


class DatasetConfig(Section):
    """One source of prompts, in a section that mixes several."""

    path: str
    """This is a prompt file, a data set's folder or hub name, or a function that returns rows, named as
    `file.py:name`."""
    name: str | None = None
    """Evaluation reports the source's rows under this name, unless they have a `data_source` column. The default is the
    file's name."""
    weight: Positive = 1.0
    """Training draws prompts from the sources in proportion to their weights, whatever their sizes."""
    subset: str | None = None
    """This chooses one of a data set's configurations, such as `main`."""
    split: str | None = None
    """This chooses a data set's split. The default is `train`, and `test` for evaluation."""
    kwargs: dict[str, Any] = {}
    """If `path` names a function, it is called with these keyword arguments."""
    prompt_column: str | None = None
    """This column of the source holds the prompt. The default is the section's `prompt_column`."""
    completion_column: str | None = None
    """This column of the source holds the completion that SFT trains on. The default is the section's
    `completion_column`."""
    _rows: Iterable[Any] | None = None

    @classmethod
    def from_python(cls, name: str, rows: Iterable[Any]) -> Self:
        """Rows that the caller holds. They travel with the settings, and are not saved with them."""
        dataset = cls(path=f"<{name}>", name=name)
        dataset._rows = rows
        return dataset

    @property
    def rows(self) -> Iterable[Any] | None:
        """The rows that were given to `from_python`, or None if `path` names them."""
        return self._rows

    @property
    def function(self) -> str | None:
        """`path`, if that names a function and no file."""
        if names_function(self.path) and not os.path.exists(self.path):
            return self.path
        return None


class PromptFiles(Section):
    """The keys that say where prompts come from, which `data` and `eval` both have."""

    path: str | None = None
    """The prompts come from this file, this data set's folder or hub name, or a function that returns rows, named as
    `file.py:name`."""
    subset: str | None = None
    """This chooses one of a data set's configurations, such as `main`."""
    split: str | None = None
    """This chooses a data set's split. The default is `train`, and `test` for evaluation."""
    kwargs: dict[str, Any] = {}
    """If `path` names a function, it is called with these keyword arguments."""
    sources: list[DatasetConfig] = []
    """To use several files or data sets, list them here in place of `path`. Their keys are under "data.sources and
    eval.sources"."""

    @property
    def datasets(self) -> list[DatasetConfig]:
        """All sources, whether they were given as `path` or as `sources`."""
        if not self.path:
            return self.sources
        return [DatasetConfig(path=self.path, subset=self.subset, split=self.split, kwargs=self.kwargs)]


class DataConfig(PromptFiles):
    """This section names the training prompts, and says how all prompts are read, including those for evaluation."""

    shuffle: bool = True
    """Each pass over a source draws its prompts in a new order, which follows from `seed`."""
    drop_last: bool | None = None
    """With a single source, each pass ends after its last full batch, as in TRL. By default this is on if
    `num_train_epochs` is set."""
    max_prompt_length: Count | None = None
    """Prompts with more tokens than this are left out and counted, and never cut. The default is what the model's
    context leaves beside a completion."""
    max_rejected_rate: Share = 0.01
    """Rows with a missing, broken or oversized image are skipped, and in a large source also those that the chat
    template rejects. The run stops if their share is above this. A source counts as having at least 1,000 rows, unless
    over half of its rows with images are rejected."""
    image_hosts: list[str] = []
    """Images that rows, tools, environments or agents name by URL are fetched from these hosts, and from no other. A
    name may have `*`, as in `*.example.org`."""
    prompt_column: str | None = None
    """This column holds the prompt. The default is `prompt`, or else `question`, `problem` or Alpaca's
    `instruction`."""
    completion_column: str | None = None
    """This column holds the completion that SFT trains on. The default is `completion`, or else `messages`, `output` or
    `response`."""
    answer_column: str | None = None
    """Reward functions get this column as `answer`. The default is `answer`, or else verl's
    `reward_model.ground_truth`, or else `solution`."""
    system_prompt: str | None = None
    """This system message is put before each prompt that has none of its own."""
    chat: bool | None = None
    """If this is true, a prompt that is plain text becomes a user's message and goes through the chat template. By
    default that happens too, except that text in a column named `prompt` is given to the model as it is, as in TRL,
    unless `system_prompt` is set."""
    chat_template: str | None = None
    """This Jinja template is used in place of the model's own chat template."""
    chat_template_kwargs: dict[str, Any] = {}
    """The chat template gets these further variables, such as `enable_thinking`."""

    def for_source(self, source: "DatasetConfig | EvalConfig") -> Self:
        """These settings with the names of columns that a source, or the `eval` section, gives for itself."""
        columns = source.model_dump(include={"prompt_column", "completion_column"}, exclude_none=True)
        return self.model_copy(update=columns)

    @property
    def template_options(self) -> dict[str, Any]:
        """The keyword arguments for transformers' `apply_chat_template`."""
        options = dict(self.chat_template_kwargs)
        if self.chat_template:
            options["chat_template"] = self.chat_template
        return options


class EvalConfig(PromptFiles):
    """This section sets up evaluation on held-out prompts.

    A run that has such prompts always evaluates after its last step.
    """

    prompt_column: str | None = None
    """This column holds the prompt. The default is `data.prompt_column`."""
    completion_column: str | None = None
    """This column holds SFT's held-out completion. The default is `data.completion_column`."""
    steps: Count | None = None
    """The run also evaluates each time that it has made this many rollout steps."""
    on_start: bool = True
    """The run also evaluates before its first step."""
    max_prompts: Count | None = None
    """Only this many rows are used, from the start of each source."""
    num_generations: Count = 1
    """Each prompt gets this many completions. It is the k of avg@k, pass@k and maj@k."""
    temperature: NonNegative | None = None
    """Evaluation samples at this temperature, and 0 is greedy. The default is `rollout.temperature`."""
    top_p: Number = Field(default=1.0, gt=0, le=1)
    """Evaluation samples only from the likeliest tokens whose probabilities add up to this."""
    top_k: Natural = 0
    """Evaluation samples only from this many likeliest tokens. With 0 there is no limit."""
    min_p: BelowOne = 0.0
    """Evaluation samples only from tokens that have at least this share of the likeliest token's probability."""
    max_completion_length: Count | None = None
    """A completion is cut off after this many tokens. The default is `rollout.max_completion_length`."""
    reward: str | None = None
    """This reward, or this key of the dict that a reward returns, decides whether a completion is right. By default the
    weighted sum decides if there is one reward or `scoring.pass_threshold` is not 1. Otherwise the reward with the
    highest weight does, leaving out those with the word "format" in their name."""
