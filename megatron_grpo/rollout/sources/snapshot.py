"""Keep a source's state while the source goes on, cheaply enough to do so before every step."""

import copy
from typing import Any

import msgspec

from megatron_grpo.records import Completion, Group
from megatron_grpo.serialization import encode_state


def snapshot(records: dict[str, Any]) -> dict[str, Any]:
    """A copy of a `state_dict`, which a checkpoint stores as it would store the original now.

    Groups share their arrays with the original. An array is replaced when tokens are added, and never written to.
    """
    copies: dict[str, Any] = {}
    for name, record in records.items():
        if name.startswith("groups-"):
            copies[name] = {position: _copy_of_group(group) for position, group in record.items()}
        else:
            copies[name] = msgspec.Raw(encode_state(record))
    return copies


def _copy_of_group(group: Group) -> Group:
    completions = [_copy_of_completion(completion) for completion in group.completions]
    return msgspec.structs.replace(group, completions=completions)


def _copy_of_completion(completion: Completion) -> Completion:
    duplicate = copy.copy(completion)
    for name in completion.__struct_fields__:
        value = getattr(completion, name)
        if type(value) in (list, dict):
            setattr(duplicate, name, value.copy())
    return duplicate
