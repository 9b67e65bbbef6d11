"""Rewards that compare text."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_grpo.rewards.answers import accepted_answers, after_reasoning

Text = str | list[dict[str, Any]]
# Only one pair of tags: text between them may hold no further tag.
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
_THINK_THEN_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"
_NO_REASONING = re.compile(r"\s*<think>\s*</think>\s*")


def readings(completions: Sequence[Text], prefixes: Sequence[str] | None) -> list[list[str]]:
    """For each completion, the assistant's whole turn. Its prefix is the part of it that stood in the prompt.

    A template switches reasoning off by an empty `<think></think>`. The turn is then also read without that.
    """
    texts = [each if isinstance(each, str) else each[-1]["content"] for each in completions]
    pairs = zip(prefixes or [""] * len(texts), texts, strict=True)
    return [[prefix + text, text] if _NO_REASONING.fullmatch(prefix) else [prefix + text] for prefix, text in pairs]


def exact_match(
    prompts: Any = None,
    completions: Sequence[Text] = (),
    completion_ids: Any = None,
    *,
    answer: Sequence[Any],
    ignore_case: bool = False,
    completion_prefixes: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the turn, or what follows its reasoning, is the `answer` or one in a list, apart from space at its ends."""

    def clean(text: object) -> str:
        return str(text).strip().casefold() if ignore_case else str(text).strip()

    scores: list[float | None] = []
    for (turn, *_others), gold in zip(readings(completions, completion_prefixes), answer, strict=True):
        given = {clean(turn), clean(after_reasoning(turn)) or clean(turn)}
        accepted = [gold, *accepted_answers(gold)] if isinstance(gold, str) else accepted_answers(gold)
        scores.append(None if gold is None else float(not given.isdisjoint(map(clean, accepted))))
    return scores


def regex_reward(
    prompts: Any = None,
    completions: Sequence[Text] = (),
    completion_ids: Any = None,
    *,
    pattern: str | Sequence[str | None],
    answer: Sequence[Any] | None = None,
    completion_prefixes: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if `pattern` is found. If it has a group named `answer`, that of its last match must be the `answer`.

    `pattern` is one expression, or a column with one for each row.
    """
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    scores: list[float | None] = []
    turns = readings(completions, completion_prefixes)
    for texts, expression, gold in zip(turns, patterns, answer or [None] * len(completions), strict=True):
        compiled = None if expression is None else re.compile(expression, re.DOTALL)
        if compiled is None or ("answer" in compiled.groupindex and gold is None):
            scores.append(None)
            continue
        matches = [match for text in texts for match in compiled.finditer(text)]
        if matches and "answer" in compiled.groupindex:
            accepted = {str(each).strip() for each in (gold, *accepted_answers(gold))}
            scores.append(float((matches[-1]["answer"] or "").strip() in accepted))
        else:
            scores.append(float(bool(matches)))
    return scores


def format_reward(
    prompts: Any = None,
    completions: Sequence[Text] = (),
    completion_ids: Any = None,
    *,
    template: str = _THINK_THEN_ANSWER,
    completion_prefixes: Sequence[str] | None = None,
    **_: Any,
) -> list[float | None]:
    """1 if the whole turn matches `template`: by default `<think>...</think><answer>...</answer>`."""
    turns = readings(completions, completion_prefixes)
    return [float(any(re.fullmatch(template, text.strip(), re.DOTALL) for text in texts)) for texts in turns]


def environment_reward(environment_rewards: list[float | None]) -> list[float | None]:
    """What each conversation's agent returned, or its environment gave in `get_reward`."""
    return environment_rewards


def none_reward(completions: Sequence[Text] = (), **_: Any) -> list[float]:
    """0 for every completion. A run that learns from a teacher alone is given this one."""
    return [0.0] * len(completions)
