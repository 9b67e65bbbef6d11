"""Ask torch's flight recorder which collectives this rank has not finished. It keeps one for NCCL and one for gloo.

On a GPU, a rank's Python stack does not tell whether it waits for another rank: the host only queues a collective, and
blocks later at any call that needs a result. Call these functions only once the process groups exist.
"""

import json
import sys
from typing import Any


def waits_in_nccl() -> bool:
    """Whether the GPU has reached a collective that has not ended. This asks nothing of CUDA, so it is always safe."""
    groups = _dump("_dump_nccl_trace_json", with_entries=False).get("pg_status", {})
    for status in groups.values():
        completed = int(status["last_completed_collective"])
        # Sends and collectives have numbers of their own, so the highest that has started may be of the other kind.
        if int(status["last_enqueued_collective"]) != completed and int(status["last_started_collective"]) > completed:
            return True
    return False


def unfinished_collectives(on_gpu: bool) -> list[str]:
    """In words, the first unfinished collective of each process group. It may hang on a GPU that has failed."""
    entries = _dump("_dump_fr_trace_json", with_entries=True).get("entries", [])
    if on_gpu:
        entries += _dump("_dump_nccl_trace_json", with_entries=True).get("entries", [])

    by_group: dict[str, str] = {}
    for entry in entries:
        if entry["retired"] or entry["state"] == "completed":
            continue
        name, description = entry["process_group"]
        number = entry["p2p_seq_id"] if entry["is_p2p"] else entry["collective_seq_id"]
        text = f"{entry['profiling_name']} number {number} of group {name}"
        if description not in ("", "undefined"):
            text += f" ({description})"
        if text.startswith("nccl") and entry["state"] == "scheduled":
            text += ", which its GPU has not reached"
        by_group.setdefault(name, text)
    return list(by_group.values())


def _dump(function: str, with_entries: bool) -> dict[str, Any]:
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, function)
    return json.loads(dump(includeCollectives=with_entries, onlyActive=False))
