"""A few tokens from an engine's current weights, for the mismatch check where a batch has none."""

from megatron_grpo.rollout.engine.vllm_engine import Decoding, Engine
from megatron_grpo.rollout.records import Completion, Group

_COMPLETIONS, _TOKENS = 8, 16


def sample_probe(engine: Engine, prompt_ids: list[int], room: int, decoding: Decoding, seed: int) -> Group:
    """The engine must be empty, and have `room` for a completion."""
    completions = {f"probe.{member}": Completion([], [], None, {}) for member in range(_COMPLETIONS)}
    for member, request in enumerate(completions):
        engine.add(request, prompt_ids, min(_TOKENS, room), decoding, seed * _COMPLETIONS + member)
    while not all(each.finish_reason for each in completions.values()):
        for progress in engine.step():
            completion = completions[progress.request]
            completion.token_ids += progress.token_ids
            completion.logprobs += progress.logprobs
            completion.finish_reason = progress.finish_reason
    return Group(0, prompt_ids, list(completions.values()))
