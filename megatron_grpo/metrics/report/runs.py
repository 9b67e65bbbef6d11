"""Read a run's folder, finished or not."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from megatron_grpo.errors import InputError
from megatron_grpo.rollout.records import Sample

_SAMPLES = 3


@dataclass
class Record:
    name: str
    series: dict[str, dict[int, float]]
    """Each metric, by step."""
    samples: list[Sample]

    def values(self, name: str) -> list[float]:
        return list(self.series.get(name, {}).values())

    def total(self, name: str) -> float:
        return sum(self.values(name))


def read_run(folder: Path, name: str) -> Record:
    series: dict[str, dict[int, float]] = {}
    for line in _lines(folder / "metrics.jsonl", dict[str, Any]):
        for key, value in line.items():
            if isinstance(value, int | float) and math.isfinite(value):
                series.setdefault(key, {})[line["step"]] = value
    if not series:
        raise InputError(f"{folder / 'metrics.jsonl'} has no step yet")
    return Record(name, series, _samples(folder / "samples.jsonl"))


def _samples(path: Path) -> list[Sample]:
    """Evenly spaced. The file is read twice, since a long run's has gigabytes."""
    if not path.exists():
        return []
    last = sum(1 for _ in _lines(path, Sample)) - 1
    chosen = {number * last // (_SAMPLES - 1) for number in range(_SAMPLES)}
    return [sample for index, sample in enumerate(_lines(path, Sample)) if index in chosen]


def _lines(path: Path, kind: Any) -> Iterator[Any]:
    """A last line that a running job has not finished is left out."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, start=1):
                try:
                    if line.strip():
                        record = json.loads(line)
                        if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                            raise ValueError("it has no step")
                        yield msgspec.convert(record, kind)
                except (ValueError, msgspec.ValidationError, RecursionError) as error:
                    if line.endswith("\n"):
                        cause = f"not valid JSON: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
                        raise InputError(f"{path}, line {number}: {cause}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Give a run's output_dir") from None
