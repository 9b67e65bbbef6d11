"""Print the reference of settings: python tools/config_reference.py > docs/settings.md"""

import json
import typing

from pydantic import BaseModel

from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.config.rollout import McpServerConfig, RewardConfig
from megatron_grpo.config.schema import Config

INTRODUCTION = """# Settings

<!-- Written by tools/config_reference.py from the sections in megatron_grpo/config. -->

Give settings in a YAML file, and override any with `--section.key VALUE`. Entries of a list go by
number (`--rewards.0.weight 2`), and `null` unsets a key. Paths in a file are relative to that file,
and paths on the command line to the working directory. `org/name` is a hub name unless that path exists.

On the command line, a list or a mapping is written as in YAML, and text stays as it is typed:
`--rollout.stop '[/INST]'` is one stop string, and `--rollout.stop '["[/INST]", "\\n\\n"]'` is two."""


def table(title: str, section: type[BaseModel]) -> str:
    lines = [f"## {title}", "", section.__doc__ or "", "", "| key | default | meaning |", "|---|---|---|"]
    for name, field in section.model_fields.items():
        if field.description is None:
            continue
        default = "" if field.is_required() or field.default is None else f"`{json.dumps(field.default, default=str)}`"
        meaning = field.description
        if typing.get_origin(field.annotation) is typing.Literal:
            meaning += " One of " + ", ".join(f"`{choice}`" for choice in typing.get_args(field.annotation)) + "."
        lines.append(f"| `{name}` | {default.replace(chr(34), '')} | {meaning} |")
    return "\n".join(lines)


def main() -> None:
    tables = [table("Top level", Config)]
    for name, field in Config.model_fields.items():
        if name == "rewards":
            tables.append(table("rewards (a list)", RewardConfig))
        elif isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            tables.append(table(name, field.annotation))
    tables.append(table("environment.mcp_servers (a list)", McpServerConfig))
    print(INTRODUCTION, *tables, table("data.sources and eval.sources (lists)", DatasetConfig), sep="\n\n")


if __name__ == "__main__":
    main()
