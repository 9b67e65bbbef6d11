"""YAML as people mean it, within limits that keep a small file from becoming a huge value."""

import re
from pathlib import Path
from typing import Any

import yaml

from megatron_grpo.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_NESTING = 2**22, 100_000, 50
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._open = 0
        self._measures: dict[int, tuple[int, int]] = {}
        """Each finished node's values and levels, with aliases counted as what they stand for."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark = self.peek_event().start_mark
        alias, self._open = self.check_event(yaml.AliasEvent), self._open + 1
        _require(self._open <= MAX_NESTING, f"it is nested deeper than the limit of {MAX_NESTING}", mark)
        node: Any = super().compose_node(parent, index)
        self._open -= 1
        _require(not alias or id(node) in self._measures, "it has an alias within itself", mark)
        if not alias:
            entries = [] if isinstance(node, yaml.ScalarNode) else node.value
            parts = [
                self._measures[id(each)]
                for entry in entries
                for each in (entry if isinstance(entry, tuple) else [entry])
            ]
            values, levels = 1 + sum(n for n, _ in parts), 1 + max((n for _, n in parts), default=0)
            _require(values <= MAX_VALUES, f"with its aliases it has over {MAX_VALUES:,} values", mark)
            _require(levels <= MAX_NESTING, f"it is nested deeper than the limit of {MAX_NESTING}", mark)
            self._measures[id(node)] = values, levels
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML keeps the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value:
            _require(str(key.value) not in seen, f"the key {key.value!r} is given twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# By YAML 1.1, 1e-6 is text, 010 is 8 and 1:30 is 90.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?(0|[1-9][\d_]{0,99})$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF|nan|NaN|NAN))$"),
    list("-+0123456789."),
)


def _require(condition: bool, problem: str, mark: Any) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def parse_yaml(text: str | bytes, source: object) -> Any:
    """A message gives the place of a mistake, but not the text there, which may hold a key."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, ", ".join(filter(None, [error.context, error.problem]))
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hint = ". Indent with spaces, not tabs" if "'\\t'" in problem else ""
        if not hint and "\xa0" in (text if isinstance(text, str) else text.decode(errors="replace")):
            hint = ". It has no-break spaces, as text copied from a web page does: make them plain ones"
        raise InputError(f"{source} is not valid YAML: {place}{problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source} is not valid YAML: {error}") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than a config's limit of {MAX_BYTES // 2**20} MiB")
    if not isinstance(settings := parse_yaml(content, path), dict):
        raise InputError(f"{path} should hold settings as `key: value` lines")
    return settings


def dump_yaml(settings: dict[str, Any]) -> str:
    """Text such as 1e5 is quoted, so that it is read back as text."""
    dumper = type("Dumper", (yaml.SafeDumper,), {"yaml_implicit_resolvers": _Loader.yaml_implicit_resolvers})
    return yaml.dump(settings, Dumper=dumper, sort_keys=False, allow_unicode=True)
