"""From a step's batch to each update's micro-batches on this rank."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megatron_grpo.config import Config
from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.speed import forward_flops
from megatron_grpo.model.packing.planner import Item, by_group, pack_alignment, plan_microbatches
from megatron_grpo.model.sharded import Microbatch, ShardedModel
from megatron_grpo.objective.advantages import Array, completion_advantages
from megatron_grpo.objective.dpo import choose_pair
from megatron_grpo.objective.loss import Update
from megatron_grpo.objective.tokens import Tokens, build_tokens
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.delivery import deliver
from megatron_grpo.rollout.records import Batch, Group, GroupSummary


@dataclass
class Minibatch:
    """One update's denominators, and this rank's micro-batches of it."""

    update: Update
    packs: list[Microbatch]
    tokens: list[Tokens]
    learning: int
    """The first this many packs have a gradient. The others are only run forward, for the metrics."""
    flops: tuple[float, float]
    """Of a forward pass on all ranks together: over those packs, and over all."""


def build_minibatches(batch: Batch, beta: float, job: Job, world: World, model: ShardedModel) -> list[Minibatch]:
    """Every rank makes the same plan from the summaries, and then fetches the tokens it needs."""
    config, ranks = job.config, job.config.parallel.data or 1
    advantages = completion_advantages(batch.summaries, config)
    minibatches, plans = [], []
    members: dict[Item, list[int]] = {}
    count = min(config.optimizer.steps_per_generation, len(batch.summaries))
    for indices in np.array_split(np.arange(len(batch.summaries)), count):
        summaries = {index: batch.summaries[index] for index in indices.tolist()}
        items = dict(
            entry for index in summaries for entry in _items(index, summaries[index], advantages[index], config)
        )
        lengths = {item: [summaries[item.group].completions[m].length for m in items[item]] for item in items}
        sequences, chosen = sum(len(summary.completions) for summary in summaries.values()), 0
        if config.loss.loss_type == "dpo":
            sequences, chosen = 2 * len(items), sum(pair[0] for pair in lengths.values())
        update = Update(sequences, sum(map(sum, lengths.values())), config.rollout.max_completion_length, beta, chosen)
        idle = _without_gradient(list(items), advantages, config)
        learning = [item for item in items if item not in idle]
        first, rest = _plan(learning, job), _plan(sorted(idle), job) if idle else [[]] * ranks
        plans.append([a + b for a, b in zip(first, rest, strict=True)])
        flops = _flops(learning, lengths, job), _flops(list(items), lengths, job)
        minibatches.append(Minibatch(update, [], [], len(first[0]), flops))
        members |= items

    needs = [{item.group for plan in plans for part in plan[rank] for item in part} for rank in range(ranks)]
    groups = deliver(world, batch.held, [needs[rank] for rank in world.all_gather_object(model.data_rank, int)])
    for minibatch, plan in zip(minibatches, plans, strict=True):
        for part in plan[model.data_rank]:
            runs = {run[0].group: [m for item in run for m in members[item]] for run in by_group(part)}
            packed = [(groups[g].prompt_ids, [groups[g].completions[m] for m in run]) for g, run in runs.items()]
            rows = [(groups[g], groups[g].completions[m], advantages[g][m]) for g, run in runs.items() for m in run]
            if config.loss.loss_type == "dpo":  # Within a pair, the other one is the baseline.
                rows = [(group, completion, (-1) ** number) for number, (group, completion, _) in enumerate(rows)]
            minibatch.packs.append(packed)
            minibatch.tokens.append(build_tokens(rows, config, world.device))
    return minibatches


def pack_probes(groups: Sequence[Group], job: Job, model: ShardedModel) -> list[tuple[Microbatch, list[float]]]:
    """This rank's micro-batches, each with the engine's log-probs of its targets."""
    items = [
        Item(index, member, len(group.prompt_ids), len(completion.token_ids))
        for index, group in enumerate(groups)
        for member, completion in enumerate(group.completions)
    ]
    packs: list[tuple[Microbatch, list[float]]] = []
    for part in _plan(items, job)[model.data_rank]:
        runs = [(groups[run[0].group], run) for run in by_group(part)]
        packed = [(group.prompt_ids, [group.completions[item.member] for item in run]) for group, run in runs]
        packs.append((packed, [x for _, completions in packed for c in completions for x in c.logprobs]))
    return packs


def _items(group: int, summary: GroupSummary, advantages: Array, config: Config) -> Iterator[tuple[Item, list[int]]]:
    """What a group adds to the loss, each with its members."""
    masked, completions = config.loss.mask_truncated_completions, summary.completions
    kept = [member for member, completion in enumerate(completions) if not (completion.truncated and masked)]
    units = [[member] for member in kept]
    if config.loss.loss_type == "dpo":
        units = [choose_pair(advantages, [member for member in kept if completions[member].scored])]
    for unit in filter(None, units):
        length = sum(completions[member].length + completions[member].read for member in unit)
        yield Item(group, unit[0], summary.prompt_length, length), unit


def _without_gradient(items: Sequence[Item], advantages: Sequence[Array], config: Config) -> set[Item]:
    """Completions whose advantage is 0, where the loss has no term that does without one."""
    loss, idle = config.loss, set()
    if not (
        loss.beta or loss.entropy_coef or loss.router_aux_loss_coef or loss.function or config.advantage.continuations
    ):
        for group in by_group(items):
            zeros = [item for item in group if advantages[item.group][item.member] == 0]
            # Parting a group repeats its prompt's forward pass, and saves backward passes that cost twice as much.
            if len(zeros) == len(group) or 2 * sum(item.cost for item in zeros) > group[0].prompt_length:
                idle.update(zeros)
    return idle


def _plan(items: Sequence[Item], job: Job) -> list[list[list[Item]]]:
    parallel, alignment = job.config.parallel, pack_alignment(job.config)
    budget = parallel.max_tokens_per_microbatch // alignment * alignment
    multiple = parallel.pipeline if parallel.interleaving else 1
    span = job.architecture.token_flops / job.architecture.pair_flops
    return plan_microbatches(items, parallel.data or 1, budget, multiple, span)


def _flops(items: Sequence[Item], targets: Mapping[Item, list[int]], job: Job) -> float:
    return sum(
        forward_flops(
            job.architecture, run[0].prompt_length, [item.length for item in run], sum(sum(targets[i]) for i in run)
        )
        for run in by_group(items)
    )
