"""Keep tokens and keys out of what a run writes."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron_grpo.config.rollout import RewardConfig
from megatron_grpo.config.schema import Config

REDACTED = "<redacted>"
_WORDS = (
    r"(api|access|private|secret)[-_]?key|secret|passw(or)?d|credential|authorization"
    r"|(access|auth|api|bearer|hf|hub|session)[-_]?token"
)
# A name that ends in one of those holds a secret. A name like `key` or `api_key_env` may, if its value looks random.
_SECRET_NAME = re.compile(rf"({_WORDS})s?$", re.IGNORECASE)
_DOUBTFUL_NAME = re.compile(rf"{_WORDS}|(^|[-_])(key|token)$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*[A-Za-z])(?=(?:\D*\d+){2})[\w.+=~-][\w.+/=~-]{11,}|[A-Za-z0-9]{24,}")
# A URL's password, a key in its query, and the common services' keys.
_SECRET_TEXT = re.compile(
    r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?P<query>[?&](?:[\w-]*[-_]|api)?(?:key|token)=)[\w.~%-]{8,}"
    r"|\b(?:hf_[A-Za-z]{34}\b|sk-[\w-]{32,})"
)
_SHORTEST_SCRUBBED = 6


def _is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _RANDOM.fullmatch(value)))


def _without_keys(text: str) -> str:
    return _SECRET_TEXT.sub(lambda match: (match["query"] or "") + REDACTED, text)


def redacted(value: Any, name: str = "") -> Any:
    """Settings in which secrets, known by their names or their form, are replaced."""
    if isinstance(value, Mapping):
        return {key: redacted(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, name) for item in value]
    if not isinstance(value, str):
        return value
    return REDACTED if _is_secret(name, value) else _without_keys(value)


def public_settings(config: Config) -> dict[str, Any]:
    return redacted(config.model_dump(mode="json", exclude={"max_steps"} if config.num_train_epochs else None))


def scrubbed(text: str, rewards: Sequence[RewardConfig]) -> str:
    """A message without the secrets in the rewards' arguments and in environment variables."""
    # Among settings, such names may be a stop token's or an answer's.
    variables = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))]
    for secret in (*variables, *_secrets([dict(os.environ), *(reward.kwargs for reward in rewards)])):
        text = text.replace(secret, REDACTED) if len(secret) >= _SHORTEST_SCRUBBED else text
    return _without_keys(text)


def secret_errors(config: Config) -> Iterator[str]:
    """A message for each setting that is still redacted, but for the rewards and data that a replay never reads."""
    sections = config.model_dump(mode="json", exclude={"rewards", "data", "eval"} if config.rollout.replay else None)
    sections |= {f"rewards.{index}": reward for index, reward in enumerate(sections.pop("rewards", []))}
    for section, values in sections.items():
        for key, value in values.items() if isinstance(values, dict) else ():
            if REDACTED in json.dumps(value):
                yield f"{section}.{key} holds {REDACTED}, as a saved config keeps no secrets: give the value again"


def may_be_same(saved: Any, current: Any) -> bool:
    """Whether a setting may be what was saved, in which a redacted part stands for anything."""
    if saved == current:
        return True
    pattern = r'(?:[^"\\]|\\.)*'.join(map(re.escape, json.dumps(saved, sort_keys=True).split(REDACTED)))
    return bool(re.fullmatch(pattern, json.dumps(current, sort_keys=True)))


def _secrets(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else ((name, item) for item in value):
            yield from _secrets(item, str(key))
    elif isinstance(value, str) and _is_secret(name, value):
        yield value
