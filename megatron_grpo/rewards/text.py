"""Rewards that compare text."""

import re
from collections.abc import Sequence
from typing import Any

from megatron_grpo.data.messages import text_of
from megatron_grpo.rewards.answers import accepted_answers, after_reasoning

Text = str | list[dict[str, Any]]
# Only one pair of tags: text between them may hold no further tag.
_UNTAGGED = r"(?:(?!</?(?:think|answer)>).)*"
_THINK_THEN_ANSWER = rf"<think>{_UNTAGGED}</think>\s*<answer>{_UNTAGGED}</answer>"
_NO_REASONING = re.compile(r"\s*<think>\s*</think>\s*")


def readings(completions: Sequence[Text], prefixes: Sequence[str] | None) -> list[list[str]]:
    """For each completion, the assistant's whole last turn. Its prefix is the part of it that stood in the prompt.

    A template switches reasoning off by an empty `<think></think>`. The turn is then also read without that.
    """
    turns = []
    for completion, prefix in zip(completions, prefixes or [""] * len(completions), strict=True):
        text = completion
        if not isinstance(text, str):
            message = next((each for each in reversed(text) if each.get("role", "assistant") == "assistant"), {})
            text = text_of(message)
            # Of a message that was parsed, as TRL's may be, the reasoning goes back between its tags.
            reasoning = message.get("reasoning_content", message.get("thinking"))
            if reasoning is not None:
                prefix = f"<think>\n{reasoning}\n</think>\n\n"
        turns.append([prefix + text, text] if _NO_REASONING.fullmatch(prefix) else [prefix + text])
    return turns


def _accepted_texts(answer: Any) -> set[str]:
    """Each text that is right for a row. A table may hold a whole number as 7.0, and a list as text."""
    accepted = accepted_answers(answer)
    whole_numbers = [int(each) for each in accepted if isinstance(each, float) and each.is_integer()]
    itself = [answer] if isinstance(answer, str) else []
    return {str(each).strip() for each in (*accepted, *whole_numbers, *itself)}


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

    def clean(text: str) -> str:
        return text.strip().casefold() if ignore_case else text.strip()

    scores: list[float | None] = []
    for (turn, *_others), gold in zip(readings(completions, completion_prefixes), answer, strict=True):
        given = {clean(turn), clean(after_reasoning(turn)) or clean(turn)}
        accepted = _accepted_texts(gold)
        scores.append(float(not given.isdisjoint(map(clean, accepted))) if accepted else None)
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

    That match must end after the reasoning. `pattern` is one expression, or a column with one for each row.
    """
    patterns = [pattern] * len(completions) if isinstance(pattern, str) else pattern
    scores: list[float | None] = []
    turns = readings(completions, completion_prefixes)
    answers = [None] * len(completions) if answer is None else answer
    for texts, expression, gold in zip(turns, patterns, answers, strict=True):
        scores.append(None if expression is None else _regex_score(re.compile(expression, re.DOTALL), texts, gold))
    return scores


def _regex_score(pattern: re.Pattern[str], texts: list[str], answer: Any) -> float | None:
    if "answer" not in pattern.groupindex:
        return float(any(pattern.search(text) for text in texts))
    accepted = _accepted_texts(answer)
    if not accepted:
        return None
    given = None
    for text in texts:
        reasoning_end = len(text) - len(after_reasoning(text))
        for match in pattern.finditer(text):
            if match.end() > reasoning_end:  # A guess that ends within the reasoning is no answer.
                given = (match["answer"] or "").strip()
    return float(given in accepted)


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
