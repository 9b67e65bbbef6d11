"""Find the final answer in a completion or a worked solution."""

import ast
import json
import re
from decimal import Decimal
from typing import Any

_REASONING_END = re.compile(r"</think(?:ing)?>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_REASONING_START = re.compile(r"<think(?:ing)?>|\[THINK\]|<\|channel\|>analysis")
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
# What may stand between the boxes of one answer: delimiters, "and", "or", and the next one's `x =`.
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;&{}]|\\[][(), ]|\\q?quad|\\text|and|or|\\?[A-Za-z]{1,6}(?:_\{?\w\}?)?\s*=)*+")
_MARKED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>"
    r"|####([^\n]*)\s*\Z|####( *[-$\d.,]+) *$"  # Not a Markdown heading: the last line, or a number alone.
    r"|^(?i:(?:final )?answer):([^\n]*)|^A:([^\n]*)\s*\Z",  # Before the last line, `A:` is a list's label.
    re.DOTALL | re.MULTILINE,
)
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_DIGITS})(?:/\d+)?")
_PLAIN_NUMBER = re.compile(rf"([-+]?)\s*\\?[$€£]?\s*(-?(?:{_DIGITS}))\s*\$?\.?")
_SCIENTIFIC = re.compile(
    r"(?<![\w.,/^])(\d+(?:\.\d*)?|\.\d+)"
    r"(?:[eE]([-+]?\d{1,3})|\s*(?:\\times|\\cdot|[x*\u00d7\u00b7])\s*10\s*\^\s*(?:\{\s*([-+]?\d{1,3})\s*\}|([-+]?\d{1,3})))"
    r"(?![\d^]|\.\d)"
)


def after_reasoning(text: str) -> str:
    """What follows the last `</think>`. Reasoning that was never finished leaves nothing."""
    rest = _REASONING_END.split(text)[-1]
    return "" if _REASONING_START.search(rest) else rest


def marked_answer(text: str) -> str | None:
    """The last closed box with any that are listed before it, or else the last `<answer>`, `####` or `Answer:` line."""
    boxes = _boxes(text)
    if boxes and "</answer>" not in text[boxes[-1][1] :].partition("<answer>")[2]:
        listed = [boxes.pop()]
        while boxes and _BETWEEN_BOXES.fullmatch(text, boxes[-1][1], listed[-1][0]):
            listed.append(boxes.pop())
        return ", ".join(dict.fromkeys(content for *_, content in reversed(listed)))
    marked = [content.strip().strip("*") for match in _MARKED.finditer(text) for content in match.groups() if content]
    return marked[-1] if marked and marked[-1] else None


def _boxes(text: str) -> list[tuple[int, int, str]]:
    """The closed boxes that hold no other: each one's start, end and content."""
    opened: list[re.Match[str]] = []
    boxes: list[tuple[int, int, str]] = []
    for match in _BOX_OR_BRACE.finditer(text):
        if match["box"] or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened and (start := opened.pop())["box"]:
            innermost = not boxes or boxes[-1][0] < start.start()
            boxes += [(start.start(), match.end(), text[start.end() : match.start()].strip())] if innermost else []
    return boxes


def accepted_answers(answer: Any) -> list[Any]:
    """A row's answer, or each in its list. As text, only a list of quoted texts is one: `[1, 2]` is an interval."""
    if isinstance(answer, str) and re.match(r"""\s*\[\s*['"]""", answer):
        try:
            listed = json.loads(answer) if answer.lstrip("[ \n").startswith('"') else ast.literal_eval(answer.strip())
        except (ValueError, SyntaxError):
            listed = None
        answer = listed if isinstance(listed, list) else answer
    return [each for each in (answer if isinstance(answer, list | tuple) else [answer]) if each is not None]


def written_out(text: str) -> str:
    """With each number in scientific notation, such as 4e-5 or 4 x 10^{-5}, as its exact decimal."""
    return _SCIENTIFIC.sub(lambda match: f"{Decimal(f'{match[1]}e{match[2] or match[3] or match[4]}'):f}", text)


def plain_number(text: str) -> Decimal | None:
    """The value of text such as 025, 25.0, 1,000, $18 or 2.5e21."""
    match = _PLAIN_NUMBER.fullmatch(written_out(text.strip().replace("{,}", ",")))
    if match is None:
        return None
    value = Decimal(match[2].replace(",", ""))
    return value.copy_negate() if match[1] == "-" else value


def vote(text: str) -> str:
    """What a completion votes for, after its reasoning: its marked answer, else its last number, else its text."""
    text = after_reasoning(text)
    answer = marked_answer(text) or next(reversed(_NUMBER.findall(written_out(text))), text)
    number = plain_number(answer)
    return "".join(answer.split()) if number is None else f"{number.normalize():f}"
