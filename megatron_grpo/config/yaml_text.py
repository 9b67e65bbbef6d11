"""YAML as people mean it, within limits that keep a small file from becoming a huge value."""

import re
from pathlib import Path
from typing import Any

import yaml

from megatron_grpo.errors import InputError

MAX_BYTES, MAX_VALUES, MAX_NESTING = 2**22, 100_000, 50
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING}, or has an alias within itself"
_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        """First walk the nodes as aliases would expand them. PyYAML also keeps the last of two equal keys silently."""
        pending, values = [(node, 1)], 1
        while pending:
            parent, depth = pending.pop()
            _require(depth <= MAX_NESTING, _TOO_DEEP, parent)
            children = parent.value if isinstance(parent, yaml.SequenceNode) else []
            names = set()
            for key, value in parent.value if isinstance(parent, yaml.MappingNode) else ():
                _require(isinstance(key, yaml.ScalarNode), "a key should be a name", key)
                _require(key.value not in names, f"the key {key.value!r} is given twice", key)
                names.add(key.value)
                children.append(value)
            values += len(children)
            _require(values <= MAX_VALUES, f"with its aliases it has over {MAX_VALUES:,} values", parent)
            pending += [(child, depth + 1) for child in children]
        return super().construct_document(node)


# By YAML 1.1, 1e-6 is text, 010 is 8 and 1:30 is 90.
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in (_INT, _FLOAT)]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_INT, re.compile(r"[-+]?(0|[1-9][\d_]{0,99})$"), list("-+0123456789"))
_NUMBER = re.compile(r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.(inf|Inf|INF|nan|NaN|NAN))$")
_Loader.add_implicit_resolver(_FLOAT, _NUMBER, list("-+0123456789."))


def _require(condition: bool, problem: str, node: yaml.Node) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse_yaml(text: str | bytes, origin: object) -> Any:
    """The value of YAML text. An error gives the place of a mistake, but not the text there, which may be a secret."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, ", ".join(filter(None, [error.context, error.problem]))
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        hint = ". YAML takes plain spaces, not tabs or no-break spaces" * isinstance(error, yaml.scanner.ScannerError)
        raise InputError(f"{origin} is not valid YAML: {place}{problem}{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{origin} is not valid YAML: {_TOO_DEEP}") from None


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
    """YAML that `parse_yaml` reads back as it was: text such as 1e5 is quoted."""
    dumper = type("Dumper", (yaml.SafeDumper,), {"yaml_implicit_resolvers": _Loader.yaml_implicit_resolvers})
    return yaml.dump(settings, Dumper=dumper, sort_keys=False, allow_unicode=True)
