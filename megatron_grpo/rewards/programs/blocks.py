"""Find the program in a completion, and the code that its prompt has already given."""

import ast
import builtins
import re
import textwrap
import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

_OPENING = re.compile(r"(?<![`~])(`{3,}+|~{3,}+)[ \t]*+([\w+#.-]*+)([^\n]{0,2000}+)")
_PYTHON = ("", "python", "py", "python3", "py3")
_FIRST_WORD = re.compile(r"\s*(?:def|class|import|from|async|print)\b")
_CODE_START = re.compile(r"^(?:from \S+ import |import \w|(?:async )?def \w+\(|class \w+[(:])", re.MULTILINE)
_PRINTS = re.compile(r"\bprint\s*\(|\bwrite(?:lines)?\b|\bstdout\b")
_READS = re.compile(r"\binput\b|\bstdin\b|\bopen\(0|\bfileinput\b|\bread\(0")
_MOST_ATTEMPTS = 20
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class Program(NamedTuple):
    preamble: str
    """The prompt's imports and helpers, which run first."""
    source: str


class Starter(NamedTuple):
    """The code in a prompt that asks for a function."""

    text: str = ""
    """All of it, if it ends in a function whose body is still to be written."""
    function: str | None = None
    """That function's name."""
    helpers: str = ""
    """Its imports, and whatever else is finished."""


def parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def code_blocks(text: str) -> list[str]:
    """The closed blocks that are marked as Python, or not marked. A fence may stand in mid-line."""
    return _read_fences(text)[0]


def _read_fences(text: str) -> tuple[list[str], str]:
    """The closed blocks of Python, and the rest of the text from a fence that is never closed."""
    blocks: list[str] = []
    position = 0
    while opening := _OPENING.search(text, position):
        fence, language, rest = opening.groups()
        is_python = language.lower() in _PYTHON
        starts_line = not text[text.rfind("\n", 0, opening.start()) + 1 : opening.start()].strip()
        names_language = is_python or re.fullmatch(r"\w[\w+#-]*", text[opening.end(1) : opening.end(2)])
        if language and is_python and _FIRST_WORD.match(rest):
            start = opening.end(2)
        elif fence not in rest and (starts_line or (names_language and not rest.strip())):
            start = opening.end()
        else:  # The text only speaks of fences.
            position = opening.end(1) + max(0, text[opening.end(1) : opening.end()].find(fence) + len(fence))
            continue
        end = _closing(text, fence, start, is_python)
        if end is None:
            return blocks, text[opening.start() :]
        if is_python:
            blocks.append(text[start:end].lstrip(" ").lstrip("\r\n"))
        position = end + len(fence)
    return blocks, ""


def _closing(text: str, fence: str, start: int, is_python: bool) -> int | None:
    """The first fence before which the code is whole, as one may stand in a string. Else the first at a line's edge."""
    at_edge = None
    end = text.find(fence, start)
    for _ in range(_MOST_ATTEMPTS):
        if end < 0:
            break
        line = text[text.rfind("\n", 0, end) + 1 : end]
        ends_line = not text[end : end + 200].partition("\n")[0].strip(" \t\r" + fence[0])
        is_at_edge = ends_line or not line.strip()
        if is_python and (is_at_edge or "#" not in line) and parse(textwrap.dedent(text[start:end])):
            return end
        if is_at_edge and at_edge is None:
            at_edge = end
        if is_at_edge and not is_python:
            break
        end = text.find(fence, end + len(fence))
    return at_edge


def program_for_input(text: str, prompt: Any) -> Program | None:
    """The last block that prints. One that only shows how to call an earlier program is passed over."""
    blocks = [textwrap.dedent(block) for block in code_blocks(_open_fence(prompt) + text)]
    chosen = None
    for block in blocks:
        if not _PRINTS.search(block):
            continue
        is_example = chosen and _READS.search(chosen) and not _READS.search(block) and _uses(block, chosen)
        if not is_example and not block.startswith(">>>"):
            chosen = block
    if chosen is None:
        return Program("", blocks[-1]) if blocks else None
    return Program("", _definitions_from(blocks, chosen, ()) + chosen)


def program_for_calls(text: str, prompt: Any, starter: Starter, names: Collection[str]) -> Program | None:
    """The last block that defines one of `names`, or else the body of the starter's function."""
    opened = _open_fence(prompt)
    blocks = code_blocks(opened + text)
    dedented = [textwrap.dedent(block) for block in blocks]
    listed = "|".join(map(re.escape, names)) or "(?!)"
    for pattern in (rf"^[ \t]*(?:async )?(?:def|class)\s+(?:{listed})\b", rf"^(?:{listed})\s*=(?!=)"):
        defining = [block for block in dedented if re.search(pattern, block, re.MULTILINE)]
        if defining:
            return Program(starter.helpers, _definitions_from(dedented, defining[-1], names) + defining[-1])
    if starter.text:
        return _continued(starter, text, blocks)
    return Program(starter.helpers, dedented[-1]) if blocks else None


def _continued(starter: Starter, text: str, blocks: list[str]) -> Program | None:
    """The starter, completed by text that has no fence before it, or by the last block that returns something."""
    bodies = [block for block in blocks if re.search(r"\b(?:return|yield)\b", block)]
    unfenced = text.partition("```")[0]
    if unfenced.strip() and parse(starter.text + unfenced):
        return Program("", starter.text + unfenced)
    body = bodies[-1] if bodies else unfenced
    if not body.strip():
        return None
    head = starter.text.rstrip() + "\n"
    indentation = re.findall(r"^([ \t]*)(?:async )?def ", head, re.MULTILINE)[-1] + "    "
    attempts = [head + textwrap.indent(textwrap.dedent(body), indentation), head + indentation + body.lstrip()]
    return Program("", next(filter(parse, attempts), attempts[0]))


def _definitions_from(blocks: list[str], chosen: str, wanted: Collection[str]) -> str:
    """Imports and definitions from the other blocks, for the names that the chosen one needs and lacks."""
    tree = parse(chosen)
    if tree is None or len(blocks) == 1 or "__future__" in chosen:
        return ""
    statements = [each for other in map(parse, blocks) if other for each in other.body]
    lacking = (_loaded(tree) | set(wanted)) - _bound(tree) - set(vars(builtins))
    found: dict[int, ast.stmt] = {}
    latest = {name: index for index, each in enumerate(statements) for name in defined_names(each)}
    while lacking:
        index = latest.get(lacking.pop())
        if index is not None and index not in found:
            found[index] = statements[index]
            lacking |= _loaded(found[index]) - _bound(found[index]) - _bound(tree)
    return "".join(ast.unparse(found[index]) + "\n" for index in sorted(found))


def defined_names(statement: ast.AST) -> set[str]:
    if isinstance(statement, _Function | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign):
        return {target.id for target in statement.targets if isinstance(target, ast.Name)}
    return set()


def _loaded(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


def _bound(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        names |= defined_names(node)
        if isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names


def _uses(block: str, earlier: str) -> bool:
    tree = parse(block)
    earlier_tree = parse(earlier)
    return bool(tree and earlier_tree and (_loaded(tree) - _bound(tree)) & _bound(earlier_tree))


def prompt_text(prompt: Any) -> str:
    """A text prompt, or the last message of a chat's user."""
    if isinstance(prompt, list):
        prompt = next((each.get("content") for each in reversed(prompt) if each.get("role") == "user"), "")
    return prompt if isinstance(prompt, str) else ""


def _open_fence(prompt: Any) -> str:
    """A text prompt may end within a block, which the completion closes."""
    return _read_fences(prompt)[1] if isinstance(prompt, str) else ""


def read_starter(text: str, entry_point: str | None) -> Starter:
    """The code in a prompt that has the function `entry_point`, or without one, that ends in an unfinished function."""
    blocks, unclosed = _read_fences(text)
    start = _CODE_START.search(text)
    candidates = [text, unclosed.partition("\n")[2], *map(textwrap.dedent, reversed(blocks))]
    if start:  # Prose may stand before the code, and after its last docstring.
        code = text[start.start() :]
        candidates += [code, code[: max(code.rfind('"""'), code.rfind("'''")) + 3]]
    for code in candidates:
        tree = parse(code) or parse(code.rstrip() + " ...")
        if tree is None or not tree.body:
            continue
        last = tree.body[-1].body[-1] if isinstance(tree.body[-1], ast.ClassDef) else tree.body[-1]
        unfinished = last.name if isinstance(last, _Function) and _is_unfinished(last) else None
        functions = {node.name for node in ast.walk(tree) if isinstance(node, _Function)}
        if unfinished or entry_point in functions:
            helpers = [each for each in tree.body if _is_helper(each, entry_point or unfinished)]
            return Starter(code if unfinished else "", unfinished, ast.unparse(ast.Module(helpers, [])))
    return Starter()


def _is_unfinished(function: _Function) -> bool:
    """HumanEval has a function that imports before its docstring."""
    return all(
        isinstance(each, ast.Pass | ast.Import | ast.ImportFrom)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in function.body
    )


def _is_helper(statement: ast.stmt, entry_point: str | None) -> bool:
    """Whether it is given, and not what the model is asked to write or to mend."""
    if isinstance(statement, ast.Assign):
        return not any(isinstance(node, ast.Name) and node.id == entry_point for node in ast.walk(statement))
    functions = [node for node in ast.walk(statement) if isinstance(node, _Function)]
    is_asked_for = any(each.name == entry_point or _is_unfinished(each) for each in functions)
    return bool(defined_names(statement)) and not is_asked_for
