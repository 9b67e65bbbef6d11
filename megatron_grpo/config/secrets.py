"""Keep tokens and keys out of what a run writes."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from megatron_grpo.config.schema import Config

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(api|access|private)[-_]?key|secret|passw(or)?d|credential|authorization"
    r"|^(key|token)$|(access|auth|api|bearer|hf|hub|session)[-_]?token",
    re.IGNORECASE,
)
# A URL's password, a key in its query, and the common services' keys.
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?:(?<=key=)|(?<=token=))[\w.~%-]{8,}|\b(?:hf_[A-Za-z]{34}\b|sk-[\w-]{32,})"
)
_SHORTEST_SCRUBBED = 6


def redacted(value: Any, name: str = "") -> Any:
    """Settings in which secrets, known by their names or their form, are replaced."""
    if isinstance(value, Mapping):
        return {key: redacted(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return REDACTED if _SECRET_NAME.search(name) else _SECRET_TEXT.sub(REDACTED, value)


def public_settings(config: Config) -> dict[str, Any]:
    return redacted(config.model_dump(mode="json"))


def scrubbed(text: str, config: Config) -> str:
    """A message without the secrets of the settings and of the environment's variables."""
    # Among settings, such names may be a stop token's or an answer's.
    variables = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for secret in (*variables, *_secrets([dict(os.environ), *(reward.kwargs for reward in config.rewards)])):
        text = text.replace(secret, REDACTED) if len(secret) >= _SHORTEST_SCRUBBED else text
    return _SECRET_TEXT.sub(REDACTED, text)


def secret_faults(config: Config) -> Iterator[str]:
    for index, reward in enumerate(config.rewards):
        if REDACTED in json.dumps(reward.kwargs, default=str) and not config.rollout.replay:
            yield f"rewards.{index}.kwargs holds {REDACTED}, as a saved config keeps no secrets: give the value again"


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _secrets(item, str(key))
    elif isinstance(value, str) and _SECRET_NAME.search(name):
        yield value
