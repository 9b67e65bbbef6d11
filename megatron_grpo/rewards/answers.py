"""Find the final answer in a completion or a worked solution."""

import ast
import json
import math
import re
from typing import Any, NamedTuple

from megatron_grpo.rewards.notation import DOLLAR_FORMULA, exact_number, list_items, plain
from megatron_grpo.rewards.units import PERCENT, read_quantity

LONGEST_ANSWER = 2000
"""In characters. Of a text with no marked answer, this much of the end is read."""

_REASONING_END = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")
_REASONING_START = re.compile(r"<(?:seed:)?think(?:ing)?>|\[THINK\]|<\|channel\|>analysis|<\|channel>thought")
_BOX_OR_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\.|[{}]")
_TAGGED = re.compile(
    r"<answer>((?:(?!<answer>).)*?)</answer>|<\|begin_of_box\|>((?:(?!<\|begin_of_box).)*?)<\|end_of_box\|>", re.DOTALL
)
DOUBT = r"(?:also|else|maybe|perhaps|possibly|probably|alternatively|(?:it )?(?:could|might|may)(?: also)? be)"
_NAMED = r"\\?[A-Za-z]{1,6}(?:_\{?\w\}?)?\s*="
# What may stand between the boxes of one answer: delimiters, "and", "or maybe", and the next one's `x =`.
_BETWEEN_BOXES = re.compile(rf"(?:[\s$,;&{{}}/*(]|\\[][(), ]|\\q?quad|\\text|and|or|{DOUBT}|{_NAMED})*+")
_LABELLED = re.compile(
    r"(?<!#)####(?!#)([^\n]*+)\s*+\Z|####( *+[-$\d.,]++) *$"  # Not a Markdown heading: the last line, or a number.
    r"|\\boxed ++([^\s${}]++)"
    r"|^A:([^\n]*+)\s*+\Z",  # Before the last line, `A:` is a list's label.
    re.MULTILINE,
)
_ANNOUNCED = re.compile(
    r"(?:(?<!if the )(?<!if my )\banswers?\b(?: (?:to|for) (?:the|this|your) (?:question|problem))?[*\"]*"
    r"(?: ?:| (?:is|are|would be|should be|must be|will be)\b)|^#+ (?:final )?answer$|^\*\*(?:final )?answer\*\*$"
    r"|答案[是为:\uff1a])[\s:\uff1a]*+(?:\*\*\s++)?",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE_END = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]|(?P<end>\n|(?<!\b[A-Z])[.!](?= +(?!Or\b)[A-Z]))", re.DOTALL)
REASON = re.compile(r"[\s,(]\b(?:because|since|which|(?:but |and )?not|rather than|instead of|whereas|while)\b")

_WORD = re.compile(
    r"(?<![\\\w{])(?!(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?\b|(?:log|exp|sqrt|mod|abc|xyz|inf|infinity)\b)"
    r"(?:[^\W\d_]{3,}|(?i:is|of|to|in|at|it|so|we|he|be))(?![\w(^{])"
)
_LEAD_IN = re.compile(r"(?:[A-Za-z' ]+:|[A-Za-z']+(?:\s[A-Za-z']+)+\s|(?i:about|approximately|roughly|only|exactly)\s)")
_QUALIFIED = re.compile(
    r"(?i)\b(?:not|no|than|least|most|except|over|under|above|below|between|minus|negative|root)\b|n't"
)
_BRACKETED = r"[(\[][-\d .,/\\{}a-z]{1,40}[)\]]"
_TERM = rf"(?:(?=[(\[]-?[\d\\])(?![^)\]]*(?<![\\a-z])[a-z]{{2}}){_BRACKETED}|[^\s,;:*()\[\]]|(?<=\d)[,:*](?=\d))++"
_TOKEN = re.compile(rf"{DOLLAR_FORMULA}|\\\(.+?\\\)|(?s:\\\[.+?\\\])|{_TERM}")
_OPERATOR = re.compile(r"[-+*/^\u00d7÷x]|\\times|\\cdot")
_JOINED = re.compile(rf"(?: [A-Za-z]+){{0,2}}?[ ,;(]*\b(?:and|or)(?:[ ,]+{DOUBT})* *(?:{_NAMED} *)?|[ *]*")
_COMMA = re.compile(rf"(?:[,;]| to) *(?:{DOUBT} *)?(?:{_NAMED} *)?")
_DENIED = re.compile(r"(?:\bnot|n't|\bnever|rather than|instead of)(?: be| equal(?: to)?)?[ *]*$")


class Statement(NamedTuple):
    """Where a text gives its answer."""

    text: str
    start: int
    end: int
    is_boxed: bool = False


def after_reasoning(text: str) -> str:
    """What follows the last `</think>`. Reasoning that was never finished leaves nothing."""
    rest = _REASONING_END.split(text)[-1]
    return "" if _REASONING_START.search(rest) else rest


def accepted_answers(answer: Any) -> list[Any]:
    """A row's answer, or each in its list. As text, only a list of quoted texts is one: `[1, 2]` is an interval."""
    if hasattr(answer, "tolist"):
        answer = answer.tolist()
    if isinstance(answer, str) and re.match(r"""\s*\[\s*['"]""", answer):
        try:
            listed = json.loads(answer) if answer.lstrip("[ \n").startswith('"') else ast.literal_eval(answer.strip())
        except (ValueError, SyntaxError):
            listed = None
        answer = listed if isinstance(listed, list) else answer
    answers = answer if isinstance(answer, list | tuple) else [answer]
    # A table's empty cell may come as NaN.
    return [each for each in answers if each is not None and not (isinstance(each, float) and math.isnan(each))]


def marked_answer(text: str) -> Statement | None:
    """The last box or `<answer>` tag, with any that are listed before it. Else the last line such as `#### 18`."""
    boxes = _boxes(text)
    tags = [Statement((match[1] or match[2] or "").strip(), *match.span()) for match in _TAGGED.finditer(text)]
    if boxes and not (tags and tags[-1].start >= boxes[-1].end):
        return _with_those_listed_before(boxes, text)
    if tags:
        return _with_those_listed_before(tags, text)
    lines = [Statement(match[match.lastindex or 0].strip(), *match.span()) for match in _LABELLED.finditer(text)]
    return lines[-1] if lines else None


def announced_answers(text: str) -> list[Statement]:
    """The rest of each of the last few sentences that have "Answer:" or "the answer is", in order."""
    statements = []
    for match in list(_ANNOUNCED.finditer(text))[-8:]:
        rest = sentence_at(text, match.end())
        statements.append(Statement(rest, match.start(), match.end() + len(rest)))
    return statements


def sentence_at(text: str, start: int) -> str:
    rest = text[start : start + LONGEST_ANSWER]
    ends = (match.start() for match in _SENTENCE_END.finditer(rest) if match["end"])
    return rest[: next(ends, len(rest))]


def final_statement(text: str) -> Statement | None:
    """The marked answer, unless the text ends by announcing another number. Without one, the last announced answer."""
    marked = marked_answer(text)
    announced = announced_answers(text)
    if marked is None:
        return announced[-1] if announced else None
    if announced and announced[-1].start >= marked.end and not text[announced[-1].end :].strip(" .\n"):
        last = announced[-1]
        if _is_integer(marked.text) and _is_integer(last.text):
            return last
    other = re.match(rf"(?:[$ ,(]|\\\))*or (?:{DOUBT} )?\$?(-?\d+)\$?\)?\.?$", sentence_at(text, marked.end))
    if other and _is_integer(marked.text):
        return marked._replace(text=f"{marked.text}, {other[1]}")
    return marked


def final_answer(text: str, is_reference: bool = False) -> str:
    """The answer that a text gives, in plain notation. Several values are separated by commas.

    A reference, which is a row's answer, is taken whole unless it has several sentences.
    """
    statement = final_statement(text)
    if statement is not None and statement.is_boxed:
        unit = "" if is_reference else _unit_after(statement, text)
        return _without_lead_ins(statement.text + unit)
    if statement is not None:
        # A tag may hold whole sentences, with "the answer is" among them.
        inner = announced_answers(statement.text)
        stated = inner[-1].text if inner else statement.text
        stated = re.sub(r'\A"?([^"{}]*)"?\s*\}\s*\Z', r"\1", stated)  # The end of a JSON object
        stated = REASON.split(stated[:LONGEST_ANSWER], maxsplit=1)[0]
        if _is_formula(stated):
            return plain(stated)
        values = _values_in_prose(stated, prefer_leading=True)
        # After an "Answer:" in the first line, or one that no value follows, the work may only begin.
        is_first = "\n" not in text[: statement.start].strip() and not re.match(r"[\W\d]", stated)
        only_begins = text[statement.end :].strip(" .\n") and (is_first or not values) and len(stated.split()) > 3
        if marked_answer(text) or not only_begins:
            return values or plain(stated)

    text = text.strip()
    is_short = len(text) <= LONGEST_ANSWER
    if is_short and _is_formula(text) and (is_reference or "\n" not in text):
        return plain(text)
    if is_short and is_reference and len(sentence_at(text, 0)) == len(text):
        return _without_lead_ins(text)
    ending = text if is_short else text[-LONGEST_ANSWER:].partition(" ")[2]
    return _values_in_prose(ending, prefer_leading=False) or plain(ending)


def _unit_after(box: Statement, text: str) -> str:
    """The unit that follows a boxed number, as in "$\\boxed{12}$ km"."""
    number = plain(box.text[:LONGEST_ANSWER])
    if exact_number(number) is None:
        return ""
    following = plain(re.sub(r"\$|\\\)", "", sentence_at(text, box.end)[:80]))
    words = " " + re.split(r"[,;(]|\b(?:and|or)\b", following)[0].strip()
    quantity = read_quantity(number + words)
    # The box of "\boxed{5} million" or "\boxed{0.5}%" holds what the question asks for.
    return words if quantity.unit not in (None, PERCENT) and quantity.value == number else ""


def _is_integer(text: str) -> bool:
    return bool(re.fullmatch(r"[$*]*-?\d+[$*]*\.?\s*", text))


def _is_formula(text: str) -> bool:
    """Whether the text has only values and units, and is no sentence."""
    return not any(_WORD.search(read_quantity(item).value) for item in list_items(plain(text)))


def _without_lead_ins(answer: str) -> str:
    """Of "the minimum is 2, the maximum is 4", only "2, 4"."""
    if len(answer) > LONGEST_ANSWER:
        return answer
    text = plain(answer)
    for item in list_items(text):
        lead_in = _LEAD_IN.match(item)
        if lead_in and _WORD.search(lead_in[0]) and re.search(r"[\d\\]", item) and not _QUALIFIED.search(lead_in[0]):
            text = text.replace(item, item[lead_in.end() :].strip(), 1)
    return text


def _values_in_prose(text: str, prefer_leading: bool) -> str:
    """The last value in some sentences, with those that are listed with it, as in "so x is 2 or 3"."""
    text = re.sub(r"<<[^<>]*>>", "", text)  # GSM8K's notes for a calculator
    lists: list[list[Statement]] = []
    for value in _values(text):
        if _DENIED.search(text[max(0, value.start - 30) : value.start]):
            continue
        if lists and _continues(lists[-1], value, text):
            lists[-1].append(value)
        else:
            lists.append([value])
    if not lists:
        return ""
    leads = prefer_leading and not text[: lists[0][0].start].strip("* ") and "=" not in text
    return ", ".join(value.text for value in lists[0 if leads else -1])


def _continues(listed: list[Statement], value: Statement, text: str) -> bool:
    between = text[listed[-1].end : value.start]
    if re.match(r"\$?\d.*=", text[value.start : value.end]):  # ", or 4*5=20" works out what stands before it.
        return False
    if _JOINED.fullmatch(between):
        return True
    # The comma of "In 2020, 12 came" makes no list.
    before = text[: listed[0].start].rstrip(" *")
    return bool(_COMMA.fullmatch(between)) and (not before or before.endswith((" is", " are", " be", ":", "=", "\n")))


def _values(text: str) -> list[Statement]:
    """Each formula in delimiters, and each number or sum of numbers, with its unit."""
    spans: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(text):
        if not re.search(r"\d|\\[a-zA-Z]|[π∞]|^(?:\$|\\[(\[]).*[-+^=/]", token[0]):
            continue
        start = token.start()
        end = start + len(token[0].rstrip(".!?\"'"))
        between = text[spans[-1][1] : start].strip(" ") if spans else None
        is_second_part = between == "" and re.fullmatch(r"\d+/\d+|\d{3}", text[start:end])  # 2 1/2, or 1 000
        if between is not None and (_OPERATOR.fullmatch(between) or is_second_part):
            start = spans.pop()[0]
        spans.append((start, end))
    return [_with_unit(text, start, end) for start, end in spans]


def _with_unit(text: str, start: int, end: int) -> Statement:
    value = plain(text[start:end].lstrip("\"'"))
    if text[start] not in "$\\" or not text[start:end].endswith(("$", "\\)", "\\]")):
        value = re.sub(r"(?<=\d)-[a-z][-a-z]+$", "", value.rpartition("=")[2])  # The 5 of "2+3=5", and of "5-day"
    words = re.match(r"\**((?: (?!and\b|or\b)[^\W\d][^\s,;:.!?*()]*| [%°][CF]?){1,4})", text[end:])
    alone = read_quantity(value)
    best = Statement(value, start, end)
    best_unit = alone.unit
    best_number = exact_number(alone.value)
    # Each further word is taken only if it changes the unit, or the number as "million" does.
    for word in re.finditer(r" \S+", words[1]) if words else ():
        quantity = read_quantity(plain(value + word.string[: word.end()]))
        number = exact_number(quantity.value)
        if quantity.unit not in (None, best_unit) or number not in (None, best_number):
            best = Statement(quantity.text, start, text.index(" ", end) + word.end())
            best_unit = quantity.unit
            best_number = number
    return best


def _boxes(text: str) -> list[Statement]:
    """The closed boxes that hold no other. An empty one, which may only quote the task, counts if it is alone."""
    opened: list[re.Match[str]] = []
    boxes: list[Statement] = []
    for match in _BOX_OR_BRACE.finditer(text):
        if match["box"] or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened:
            start = opened.pop()
            holds_another = bool(boxes) and boxes[-1].start > start.start()
            if start["box"] and not holds_another:
                content = text[start.end() : match.start()].strip()
                boxes.append(Statement(content.replace("\n", " "), start.start(), match.end(), is_boxed=True))
    return [box for box in boxes if box.text] or boxes


def _with_those_listed_before(marks: list[Statement], text: str) -> Statement:
    first = len(marks) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, marks[first - 1].end, marks[first].start):
        first -= 1
    contents = dict.fromkeys(mark.text for mark in marks[first:])
    return marks[-1]._replace(text=", ".join(contents), start=marks[first].start)
