"""Read which options of a multiple-choice question a text chooses."""

import re
from typing import NamedTuple

from megatron_grpo.rewards.answers import DOUBT, LONGEST_ANSWER, REASON, announced_answers, marked_answer, sentence_at
from megatron_grpo.rewards.notation import exact_number, plain

_NOUN = r"(?i:(?:the\s)?(?:option|choice|letter|answer)s?\s|选项)"
_LETTER = r"(?:[A-Z]|[a-j])"
_LABEL = re.compile(rf"\s*(?P<noun>{_NOUN})?(?:[(\[]\s?(?P<enclosed>{_LETTER})\s?[)\]]|(?P<bare>{_LETTER})\b(?!'))")
_AFTER_A_LABEL = re.compile(r"[.:)](?!\S)|[.:)](?=[^\W\d]{2})|\)|\s-\s(?=[^\W\d]{2})")
_FILLER = re.compile(
    r"(?i)(?:(?:clearly|definitely|therefore|thus|likely|most|probably|either|both|is|final|answer)\b|[\s:,*\"'])*"
)
_SEPARATOR = re.compile(rf"(?i)(?:[\s,;/&+|.(]*?(?:\b(?:and|or|but|{DOUBT})\b|[,;/&+|\n或和]))+")
_LATER_LABEL = re.compile(
    rf"(?P<listed>[,;/\n]|\b(?i:or|and|{DOUBT}))?\s+(?:\((?P<enclosed>[A-J])\)|(?P<closed>[A-J])[.:)]\s)"
    rf"|(?<!\b[A-Z])[\s(](?i:or|{DOUBT})\s{_NOUN}?(?P<bare>[A-J])\)?$"
)
_SUMS_UP_OTHERS = re.compile(r"(?i)\W*(?:both|all|neither|either|none|only)\b")
_CHOSEN = re.compile(
    r"(?i:\b(?:(?:correct|right|best|final|closest) (?:option|choice|one|letter|statement)s?(?: is| are|:)"
    r"|(?:I|we)(?:'d|'ll| will| would)? (?:choose|pick|select|go with)|my choice is"
    r"|(?:corresponds to|matches)(?= option))|故选|应选)[\s:\uff1a]*+"
)
_CALLED_RIGHT = re.compile(
    r"(?<![\w(])((?:\(?[A-J]\)?(?:,| or| and) ){0,9}\(?[A-J]\)?)\** (?:is|are) (?:the )?(?:correct|right|best|answer)\b"
)
_CONCLUSION = re.compile(r"(?:^|[.\n]\s*+)(?:So|Thus|Therefore|Hence)\b([^\n]{0,300})\Z")
_MENTION = re.compile(rf"(?<![\w)}}])\(([A-J])\)|\b{_NOUN}([A-J])\b")
_DENIAL = re.compile(r"(?i)\b(?:not|neither|cannot|wrong|incorrect|except|eliminat\w+|out)\b|n't")


class Choice(NamedTuple):
    letters: tuple[str, ...]
    """In capitals, in the order in which they were written."""
    rest: str = ""
    """The option's own text, if it follows the letter."""


def labelled(answer: str) -> Choice | None:
    """The choice, if this plain answer is nothing but letters, or one letter as a label with its option's text."""
    if re.fullmatch("[A-J]{2,}", answer) and list(answer) == sorted(set(answer)):
        return Choice(tuple(answer))
    choice = _leading(answer, in_prose=False)
    return None if choice is None or (choice.rest and len(choice.letters) > 1) else choice


def chosen(text: str) -> Choice | None:
    """The options that a completion names as its answer. A hedge, such as "B or C", names them all."""
    marked = marked_answer(text)
    stated = [(each.start, each.text) for each in announced_answers(text)]
    stated += [(match.start(), sentence_at(text, match.end())) for match in list(_CHOSEN.finditer(text))[-8:]]
    if marked is not None and text.startswith("A:", marked.start):
        # It may stand for "Answer:", as in GSM8K's solutions. Before words, it is an option's label.
        is_number = exact_number(plain(marked.text).lstrip("$")) is not None
        if not (labelled(plain(marked.text)) or (is_number and marked.start > 0)):
            marked = None
    if marked is not None:
        after = sentence_at(text, marked.end)
        hedge = re.match(rf"(?:[$ ,(]|\\\))*(or (?:{DOUBT} )?\W{{0,2}}[A-J]\b)", after)
        if choice := _in_statement(f"{marked.text} {hedge[1]}" if hedge else marked.text):
            return choice
        # A box may hold the value, and the sentence after it the letter.
        stated = [(start, statement) for start, statement in stated if start >= marked.start]
        stated.append((marked.start, after))
    for _, statement in sorted(stated, reverse=True):
        if choice := _in_statement(statement):
            return choice
        if _DENIAL.match(statement):
            return None
    return _unannounced(text.strip()[-LONGEST_ANSWER:]) if marked is None else None


def _in_statement(statement: str) -> Choice | None:
    text = plain(statement[:LONGEST_ANSWER])
    text = text[_FILLER.match(text).end() :].strip("\"'*}")  # type: ignore[union-attr]
    if re.fullmatch("[A-J]{2,}", text) and len(set(text)) == len(text):
        return Choice(tuple(text))
    return _leading(text, in_prose=True) or _mentioned(REASON.split(text, maxsplit=1)[0])


def _unannounced(text: str) -> Choice | None:
    """The choice of a text that says "C is correct", concludes with an option, or begins or ends with one alone."""
    if called_right := _CALLED_RIGHT.findall(text):
        return _in_statement(called_right[-1])
    conclusion = _CONCLUSION.search(text)
    if conclusion and (choice := _mentioned(plain(conclusion[1]))):
        return choice
    lines = [plain(line) for line in text.splitlines() if line.strip()]
    choices = [labelled(line) or _leading(line, in_prose=False) for line in lines]
    if not choices:
        return None
    if choices[0] and not choices[0].rest and all(each is None or each.rest for each in choices[1:]):
        return choices[0]
    if len({choice.letters for choice in choices if choice}) > 1:  # It goes through the options, or hedges.
        is_last_alone = choices[-1] and not choices[-1].rest and not (choices[-2] and not choices[-2].rest)
        return choices[-1] if is_last_alone else None
    ending = re.search(r"\b(?:is|it's|be) (\(?[A-J]\)?)$", lines[-1])
    return choices[-1] or choices[0] or (_in_statement(ending[1]) if ending else None)


def _mentioned(sentence: str) -> Choice | None:
    """The options that a sentence names by "(C)" or "option C", unless it speaks against any."""
    first = _MENTION.search(sentence)
    if first is None or _DENIAL.search(sentence):
        return None
    leading = _leading(sentence[first.start() :], in_prose=True)
    letters = [enclosed or bare for enclosed, bare in _MENTION.findall(sentence)]
    return Choice(tuple(dict.fromkeys([*letters, *(leading.letters if leading else ())])))


def _leading(text: str, in_prose: bool) -> Choice | None:
    """The letters with which a plain text begins. With `in_prose`, words may follow a letter that has no bracket."""
    label = _LABEL.match(text)
    if label is None or not _is_label(label, in_prose):
        return None
    letters = [_letter(label)]
    rest = text[label.end() :]
    while following := _next_in_list(rest.removeprefix(")"), label):
        letters.append(_letter(following))
        rest = following.string[following.end() :]
    letters = [letter.upper() for letter in letters]
    if not _SUMS_UP_OTHERS.match(rest):  # The option "(D) Both (A) and (B)" is no hedge.
        letters += _later_labels(rest, letters[-1])
    return Choice(tuple(dict.fromkeys(letters)), re.sub(r"^(?:[.:),]|\s-\s)", "", rest).strip())


def _letter(label: re.Match[str]) -> str:
    return label["enclosed"] or label["bare"]


def _is_label(label: re.Match[str], in_prose: bool) -> bool:
    """Whether a letter names an option, and does not begin a formula or a sentence, as in "A + B" or "I think"."""
    rest = label.string[label.end() :]
    if not rest or label["noun"]:
        return True
    if label["enclosed"]:
        return not re.match(r"\s*[=^_*]|[(+/]\w", rest)
    if _AFTER_A_LABEL.match(rest) or _next_in_list(rest, label):
        return True
    if not in_prose or label["bare"].islower():
        return False
    if label["bare"] in "AI" and re.match(r" [a-z]", rest):
        return bool(re.match(r" (?:because|since|as|is|which|or)\b", rest))
    return bool(re.match(r"[,;.!]|\s+(?:[^\W_]|\(|\\(?:frac|sqrt|\$))", rest))


def _next_in_list(rest: str, first: re.Match[str]) -> re.Match[str] | None:
    """The label that follows directly, as in "A, B", "A or maybe B" and "(A) (B)"."""
    separator = _SEPARATOR.match(rest)
    label = _LABEL.match(rest, separator.end() if separator else 0)
    if label is None or _letter(label).islower() != _letter(first).islower():
        return None
    if separator is None and bool(label["enclosed"]) != bool(first["enclosed"]):
        return None
    after = rest[label.end() :]
    if re.match(r"\s(?:is|are|was|would)\s(?:not|wrong|incorrect|false)|\s*[=<>^_]", after):
        return None
    is_word = label["bare"] and re.match(r" (?!and\b|or\b)[a-z]{2}", after)  # As in "C, I think"
    return None if is_word and not re.search(r"\bor\b", rest[: label.end()]) else label


def _later_labels(rest: str, previous: str) -> list[str]:
    """Further options after the first one's text, as in "(A) iron or (B) tin". Those of an explanation do not count."""
    letters = []
    claim = REASON.split(rest, maxsplit=1)[0]
    alternative = _MENTION.search(rest, len(claim))  # An option's own text may have a "because" or a "not".
    if alternative and rest[: alternative.start()].endswith(" or "):
        letters.append(alternative[1] or alternative[2])
    for match in _LATER_LABEL.finditer(claim):
        letter = match["enclosed"] or match["closed"] or match["bare"]
        is_next = ord(letter) == ord(previous) + 1
        is_ruled_out = re.match(r"\s?(?:is|are)\s*(?:$|wrong|incorrect|false)", claim[match.end() :])
        is_bracketed = claim.count("(", 0, match.start()) > claim.count(")", 0, match.start())  # As in P(A | B)
        if (match["listed"] or match["bare"] or (is_next and not is_bracketed)) and not is_ruled_out:
            letters.append(letter)
            previous = letter
    return letters
