"""Keep a run from writing to, cutting or replacing any file that is the user's."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.config.functions import named_functions
from megatron_grpo.config.schema import Config
from megatron_grpo.config.superseded import set_aside
from megatron_grpo.config.yaml_text import dump_yaml, read_yaml
from megatron_grpo.errors import InputError

LOG_FILES = ("metrics.jsonl", "rollouts.jsonl", "samples.jsonl")
HISTORY = "run_history.json"
_REPLACED = ("hf", "hf.partial", "checkpoints", HISTORY)


def overwrite_errors(config: Config, config_file: Path | None, training: bool) -> Iterator[str]:
    """Each input that is, or lies in, something that the job writes."""
    inputs: list[tuple[str, object]] = [("the config", config_file), ("rollout.replay", config.rollout.replay)]
    inputs += [("model.path", config.model.path), ("model.tokenizer", config.model.tokenizer)]
    inputs += [("lora.adapter", config.lora.adapter), *((f"{k}.path", path) for k, path in config.frozen_paths.items())]
    inputs += [(f"{name}.path", each.path) for name in ("data", "eval") for each in getattr(config, name).datasets]
    inputs += [(key, spec.rpartition(":")[0]) for key, spec in named_functions(config).items()]
    inputs += [(f"the reward model {each.name}", each.model) for each in config.rewards]
    written = (*LOG_FILES, *_REPLACED, *["adapter"] * config.lora.active) if training else ("eval.jsonl",)
    outputs = [config.output_dir / name for name in (*written, "completions")]
    for (key, name), output in itertools.product(inputs, filter(Path.exists, outputs)):
        path = Path(str(name))
        if path.is_absolute() and path.exists() and any(map(output.samefile, (path, *path.resolve().parents))):
            yield f"{key} is {path}, but this run writes to {output}: copy the input elsewhere, or change output_dir"


def save_settings(text: str, folder: Path, config_file: Path | None) -> Path:
    """Write the settings to config.yaml, or beside it if that is the job's input or was not written by a run.

    An earlier job's file moves to `superseded/`.
    """
    names = itertools.chain(["config.yaml"], (f"config.resolved{number or ''}.yaml" for number in itertools.count()))
    for path in (folder / name for name in names):
        if path.exists() and path.read_bytes() == text.encode():
            break
        if not path.exists() or (_is_a_runs(path) and not (config_file and path.samefile(config_file))):
            if path.exists():
                set_aside(path)
            path.write_text(text, encoding="utf-8")
            break
    return path


def _is_a_runs(path: Path) -> bool:
    """A run writes every section, in one layout and with no comments. A kill may have left its file empty."""
    try:
        settings = read_yaml(path)
    except InputError:
        return not path.stat().st_size
    return {"guards", "profile", "scoring"} <= settings.keys() and dump_yaml(settings).encode() == path.read_bytes()
