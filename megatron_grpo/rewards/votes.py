"""What each completion votes for in maj@k. Answers are read as the `math` reward reads them, but without SymPy."""

import re
from collections import Counter
from collections.abc import Sequence

from megatron_grpo.rewards.answers import LONGEST_ANSWER, after_reasoning, final_answer
from megatron_grpo.rewards.notation import exact_number, list_items
from megatron_grpo.rewards.options import chosen
from megatron_grpo.rewards.units import Quantity, read_quantity


def cast_votes(texts: Sequence[str]) -> list[str]:
    """For one prompt's completions, texts that are equal where the answers are. Empty for one that gives none.

    A value without a unit votes with the commonest answer that has the same number and a unit.
    """
    ballots = [_ballot(after_reasoning(text)) for text in texts]
    with_units = Counter((bare, full) for bare, full in ballots if bare != full)
    completed: dict[str, str] = {}
    for (bare, full), _ in with_units.most_common():
        completed.setdefault(bare, full)
    return [completed.get(bare, full) if bare == full else full for bare, full in ballots]


def _ballot(text: str) -> tuple[str, str]:
    """A completion's answer in one spelling: without its units, and converted to base units."""
    if choice := chosen(text):
        letters = ",".join(sorted(choice.letters))
        return letters, letters
    answer = final_answer(text)
    if len(answer) > LONGEST_ANSWER:
        return answer, answer
    quantities = [read_quantity(item) for item in list_items(answer)]
    if len({each.value.rpartition("=")[0].strip() for each in quantities}) == 1:  # "x = 2" votes for 2.
        quantities = [each._replace(value=each.value.rpartition("=")[2].strip()) for each in quantities]
    bare = {_spelling(each.value) for each in quantities}
    full = {_in_base_units(each) for each in quantities}
    return ",".join(sorted(bare)), ",".join(sorted(full))


def _in_base_units(quantity: Quantity) -> str:
    if quantity.unit is None:
        return _spelling(quantity.value)
    number = exact_number(quantity.value)
    size = f"{_spelling(quantity.value)}*{quantity.unit.size}" if number is None else str(number * quantity.unit.size)
    return size + "".join(f" {base}^{power}" for base, power in sorted(quantity.unit.dimension))


def _spelling(value: str) -> str:
    number = exact_number(value)
    if number is not None:
        return str(number)
    text = re.sub(r"\s|\\cdot(?=\s*[\\a-zA-Z(])", "", value)
    text = re.sub(r"\{(\w)\}", r"\1", text)
    if text.isalpha() and len(text) > 1:
        return text.casefold()
    is_sum = not re.search(r"[][(){}=<>]|\\[lg]e", text)
    return "+".join(sorted(text.split("+"))) if is_sum else text
