"""Find the code that a prompt has already given, on which a completion may build."""

import ast
import re
import textwrap
from typing import Any, NamedTuple

from megatron_grpo.data.messages import text_of
from megatron_grpo.rewards.programs.fences import read_fences
from megatron_grpo.rewards.programs.syntax import Function, defined_names, names_in, parse

_CODE_START = re.compile(r"^(?:from \S+ import |import \w|(?:async )?def \w+\(|class \w+[(:])", re.MULTILINE)


class Starter(NamedTuple):
    """The code in a prompt that asks for a function."""

    text: str = ""
    """All of it, if it ends in a function whose body is still to be written."""
    function: str | None = None
    """That function's name."""
    helpers: str = ""
    """Its imports, and whatever else is finished."""


NO_STARTER = Starter()


def prompt_text(prompt: Any) -> str:
    """A text prompt, or the last message of a chat's user."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        for message in reversed(prompt):
            if message.get("role") == "user":
                return text_of(message)
    return ""


def read_starter(text: str, entry_point: str | None) -> Starter:
    """The code in a prompt that has the function `entry_point`, or without one, that ends in an unfinished function."""
    for code in _possible_code(text):
        tree = parse(code) or parse(code.rstrip() + " ...")  # It may end with a bare `def f():`.
        if tree is None or not tree.body:
            continue

        unfinished = _unfinished_function(tree)
        functions = {node.name for node in ast.walk(tree) if isinstance(node, Function)}
        if unfinished or entry_point in functions:
            helpers = [statement for statement in tree.body if _is_helper(statement, entry_point or unfinished)]
            helpers_source = ast.unparse(ast.Module(helpers, type_ignores=[]))
            return Starter(code if unfinished else "", unfinished, helpers_source)
    return NO_STARTER


def _possible_code(text: str) -> list[str]:
    """The parts of a prompt that may be its code, the likeliest first."""
    fences = read_fences(text)
    unclosed_block = fences.unclosed.partition("\n")[2]
    candidates = [text, unclosed_block]
    candidates += [textwrap.dedent(block) for block in reversed(fences.blocks)]

    # Without fences, prose may stand before the code, and after its last docstring.
    start = _CODE_START.search(text)
    if start:
        code = text[start.start() :]
        last_docstring_end = max(code.rfind('"""'), code.rfind("'''")) + 3
        candidates += [code, code[:last_docstring_end]]
    return candidates


def _unfinished_function(tree: ast.Module) -> str | None:
    """The name of the function or the method with which the code ends, if its body is still to be written."""
    last = tree.body[-1]
    if isinstance(last, ast.ClassDef):
        last = last.body[-1]
    if isinstance(last, Function) and _is_unfinished(last):
        return last.name
    return None


def _is_unfinished(function: Function) -> bool:
    for statement in function.body:
        is_docstring_or_dots = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        # HumanEval has a function that imports before its docstring.
        if not is_docstring_or_dots and not isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom):
            return False
    return True


def _is_helper(statement: ast.stmt, entry_point: str | None) -> bool:
    """Whether a statement is given, and not what the model is asked to write or to mend."""
    if isinstance(statement, ast.Assign):
        return entry_point not in names_in(statement)

    functions = [node for node in ast.walk(statement) if isinstance(node, Function)]
    is_asked_for = any(function.name == entry_point or _is_unfinished(function) for function in functions)
    return bool(defined_names(statement)) and not is_asked_for
