"""Routes, for routing replay. A token's route is the experts that it is sent to in each layer that has experts.

`engine.routes` records them, and `model.routing_replay` follows them.
"""

from collections.abc import Iterator

import numpy as np

from megatron_grpo.families.base import Architecture
from megatron_grpo.families.parts.mlp import Experts
from megatron_grpo.records import Completion, Group, Prompt
from megatron_grpo.serialization import Routes

UNKNOWN = -1
"""In place of an expert's number, for a token that the trainer routes by itself."""


def routed_layers(model: Architecture) -> list[int]:
    """The numbers of the layers that have experts."""
    return [number for number, layer in enumerate(model.layout) if isinstance(layer.mlp, Experts)]


def route_shape(model: Architecture) -> tuple[int, int]:
    """The shape of one token's route: [layers that have experts, experts for each token]."""
    mixture = model.part(Experts)
    experts_per_token = mixture.per_token if mixture else 0
    return len(routed_layers(model)), experts_per_token


def prompt_with_routes(group: Group, model: Architecture) -> Prompt:
    """The group's prompt with the engine's routes, which are unknown if no sequence began with that prompt."""
    routes = group.routes
    if routes is None:
        routes = np.full((len(group.prompt_ids), *route_shape(model)), UNKNOWN, np.int16)
    return group.prompt._replace(routes=routes)


def prompt_route_errors(group: Group, model: Architecture) -> Iterator[str]:
    """What is wrong with the routes of a stored group's prompt, which may have none."""
    if group.routes is not None:
        yield from _route_errors(group.routes, len(group.prompt_ids), model)


def completion_route_errors(completion: Completion, model: Architecture) -> Iterator[str]:
    """What is wrong with the routes of a stored completion."""
    if completion.routes is None:
        yield "has no routes, which rollout.routing_replay needs"
        return
    input_tokens = sum(len(ids[:-1]) for _, ids, _, _ in completion.branches())
    yield from _route_errors(completion.routes, input_tokens, model)


def _route_errors(routes: Routes, tokens: int, model: Architecture) -> Iterator[str]:
    shape = (tokens, *route_shape(model))
    if routes.shape != shape and (tokens or routes.size):
        yield f"has routes of the shape {routes.shape}, and this model needs {shape}"
        return
    repeats_an_expert = not np.diff(np.sort(routes)).all()
    if repeats_an_expert or routes.max(initial=0) >= model.experts:
        yield f"needs routes that name different experts, below {model.experts}"
