"""Read a row's tests, in the forms that data sets have, into one of three: source, inputs and outputs, or calls."""

import ast
import base64
import json
import pickletools
import re
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from megatron_grpo.data.rows import find_column
from megatron_grpo.errors import InputError

# A row's tests are in the first of these groups of columns that has any.
_COLUMNS = (
    ("tests",),
    ("test",),
    ("test_list", "challenge_test_list"),
    ("input_output",),
    ("public_test_cases", "private_test_cases"),
    ("public_tests", "private_tests", "generated_tests"),
    ("test_cases",),
    ("unit_tests",),
    ("verification_info",),
)
_SET_UP_COLUMNS = ("test_imports", "test_setup_code")
_WRAPPERS = ("assert_case", "test_cases", "tests", "functional", "pytest", "ground_truth")
_LOOKS_LIKE_TESTS = re.compile(r"""\bassert|["'](?:inputs?|test_cases)["']\s*:""")
_PACKED = re.compile(r"eJ[A-Za-z0-9+/]{14,}={0,2}")  # zlib's header, in base64
_MOST_UNPACKED_BYTES = 2**30


class SourceTests(NamedTuple):
    source: str


class InputTests(NamedTuple):
    cases: list[tuple[str, str]]
    """Each standard input, with the output."""
    as_numbers: bool
    """Whether decimals are compared by value, as contests' judges do."""


class CallTests(NamedTuple):
    function: str
    cases: list[tuple[list[Any], Any]]
    """Each call's arguments, with the result."""
    may_be_wrapped: bool
    """APPS and TACO put some rows' results in lists of one, and write integer keys as text."""


Tests = SourceTests | InputTests | CallTests
_NO_CASES = InputTests([], False)
"""An object such as `{"inputs": [], "outputs": []}`. Another of the row's columns may still have cases."""


def column(row: Mapping[str, Any], name: str) -> Any:
    spelling = find_column(row, (name,))
    return None if spelling is None else row[spelling]


def read_tests(row: Mapping[str, Any]) -> Tests | None:
    """None for a row that has none. Tests that are there but hold no case are an error."""
    tests = _find_tests(row)
    if tests is _NO_CASES:
        raise InputError("no check runs in a row's tests, as they hold no case: give it cases, or remove the row")
    return tests


def _find_tests(row: Mapping[str, Any]) -> Tests | None:
    empty = None
    for group in _COLUMNS:
        tests = _joined([_read(column(row, name), row) for name in group])
        if tests is _NO_CASES:
            empty = tests
        elif tests is not None:
            return _with_set_up(tests, row)
    if empty is not None:
        return empty
    # verl keeps a code problem's tests where a maths problem has its answer.
    answer = row.get("answer")
    is_own_column = any(find_column(row, group) for group in _COLUMNS)
    if "reward_model" in row or not is_own_column:
        if isinstance(answer, dict) or _LOOKS_LIKE_TESTS.search(str(answer)) or _PACKED.fullmatch(str(answer)):
            return _read(answer, row)
        if "reward_model" not in row:
            names = ", ".join(name for group in _COLUMNS for name in group)
            raise InputError(f"the reward code needs a column of tests, one of {names}. On offer are {', '.join(row)}")
    return None


def read_json(text: str) -> Any:
    """With integers of any length, which `int` refuses to read from text."""
    return json.loads(text, parse_int=lambda digits: int(digits if len(digits) < 600 else Decimal(digits)))


def _read(tests: Any, row: Mapping[str, Any]) -> Tests | None:
    tests = _listed(tests)
    if isinstance(tests, str):
        tests = _decoded(tests)
    if isinstance(tests, list | tuple) and all(isinstance(each, str) for each in tests):
        tests = "\n".join(tests)
    if tests is None or isinstance(tests, str):
        return SourceTests(tests) if tests and tests.strip() else None
    if isinstance(tests, Mapping):
        return _read_object({key: value for key, value in tests.items() if value is not None}, row)
    if isinstance(tests, list | tuple) and all(isinstance(each, Mapping) for each in tests):
        return _joined([_read_case(each, row) for each in tests])
    raise _unknown(tests)


def _listed(value: Any) -> Any:
    """pandas holds a row's lists as arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def _decoded(text: str) -> Any:
    """What JSON text, a list as Python prints it, or LiveCodeBench's packed text holds. Source stays as it is."""
    stripped = text.strip()
    if _PACKED.fullmatch(stripped):
        return _decoded(_unpacked(stripped))
    if not stripped.startswith(("[", "{", '"')) and stripped != "null":
        return text
    try:
        value = read_json(stripped)
    except ValueError:
        try:
            value = ast.literal_eval(stripped)
        except (ValueError, SyntaxError, TypeError):
            return text
    return _decoded(value) if isinstance(value, str) else value


def _unpacked(text: str) -> str:
    """The text within a compressed pickle. Its opcodes are only read, as loading a pickle can run code."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        if data.startswith((b"[", b"{")):
            return data.decode()
        (content,) = [argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str)]
    except (ValueError, zlib.error):
        raise InputError("packed tests should hold one JSON text of at most 1 GiB, as LiveCodeBench's do") from None
    return content


def _read_object(tests: dict[str, Any], row: Mapping[str, Any]) -> Tests | None:
    """Lists of inputs and of outputs, as in APPS, TACO and CodeContests, or other tests under a key."""
    for key in _WRAPPERS:
        inner = _read(tests.get(key), row)
        if inner is not None and inner is not _NO_CASES:
            return inner
    inputs = _listed(tests.get("inputs", tests.get("input")))
    outputs = _listed(tests.get("outputs", tests.get("output")))
    if inputs is None and outputs is None and tests.keys() <= {*_WRAPPERS, "fn_name", "language"}:
        return _NO_CASES if tests else None
    if inputs == outputs == []:
        return _NO_CASES
    if not isinstance(inputs, list) or not isinstance(outputs, list):
        return _read_case(tests, row)
    if len(inputs) != len(outputs):
        raise InputError(f"the tests have {len(inputs)} inputs and {len(outputs)} outputs")
    function = tests.get("fn_name") or _metadata_function(row)
    pairs = zip(inputs, outputs, strict=True)
    if function:
        return _joined([_call(function, given, wanted) for given, wanted in pairs])
    return _joined([InputTests([(_stream(given), _stream(wanted))], True) for given, wanted in pairs])


def _read_case(case: Mapping[str, Any], row: Mapping[str, Any]) -> Tests:
    if "input" not in case or "output" not in case:
        raise _unknown(case)
    kind = case.get("testtype") or case.get("type")
    function = case.get("fn_name") or _metadata_function(case)
    if kind in ("functional", "function_call"):
        function = function or _metadata_function(row) or column(row, "entry_point") or _starter_function(row)
        if not function:
            raise InputError("functional tests need the function's name: give `func_name` in the column metadata")
    if function and kind not in ("stdin", "stdin_stdout"):
        return _call(function, case["input"], case["output"])
    return InputTests([(_stream(case["input"]), _stream(case["output"]))], as_numbers=kind is not None)


def _metadata_function(holder: Mapping[str, Any]) -> str | None:
    metadata = holder.get("metadata")
    if isinstance(metadata, str):
        metadata = _decoded(metadata)
    named = metadata.get("func_name") if isinstance(metadata, Mapping) else None
    return named or holder.get("func_name") or holder.get("fn_name")


def _starter_function(row: Mapping[str, Any]) -> str | None:
    match = re.search(r"^\s*def (?!__)(\w+)", column(row, "starter_code") or "", re.MULTILINE)
    return match[1] if match else None


def _call(function: str, given: Any, wanted: Any) -> CallTests:
    """LiveCodeBench and verl write each argument as a line of JSON, and the result as JSON."""
    if not isinstance(given, str):
        return CallTests(function, [(given if isinstance(given, list) else [given], wanted)], True)
    try:
        arguments = [read_json(line) for line in given.split("\n") if line.strip()]
        result = read_json(wanted) if isinstance(wanted, str) else wanted
    except ValueError:  # The text itself is the argument.
        return CallTests(function, [([given], wanted)], False)
    return CallTests(function, [(arguments, result)], False)


def _stream(value: Any, separator: str = "\n") -> str:
    """Text, a number, or a list of lines, each of which may be a list of words."""
    if isinstance(value, list):
        return separator.join(_stream(each, " ") for each in value)
    if not isinstance(value, str | int | float):
        raise _unknown(value)
    return f"{Decimal(value):f}" if type(value) is int else str(value)


def _joined(parts: list[Any]) -> Tests | None:
    has_empty = any(part is _NO_CASES for part in parts)
    parts = [part for part in parts if part is not None and part is not _NO_CASES]
    if not parts:
        return _NO_CASES if has_empty else None
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise InputError("a row's tests should be of one kind: source, inputs with outputs, or calls of a function")
    if isinstance(first, SourceTests):
        return SourceTests("\n".join(part.source for part in parts))
    return first._replace(cases=[case for part in parts for case in part.cases])


def _with_set_up(tests: Tests | None, row: Mapping[str, Any]) -> Tests | None:
    if not isinstance(tests, SourceTests):
        return tests
    set_up = [_read(column(row, name), row) for name in _SET_UP_COLUMNS]
    return _joined([*set_up, tests])


def _unknown(tests: Any) -> InputError:
    forms = "Python source, a list of objects with input and output, or an object with inputs and outputs"
    return InputError(f"tests should be {forms}, not {tests!r:.80}")
