"""From a step's batch to each update's micro-batches on this rank."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from megatron_grpo.launch.job import Job
from megatron_grpo.metrics.speed import forward_flops
from megatron_grpo.model.packing.pack import Packed
from megatron_grpo.model.packing.planner import Item, by_group, plan_for_layout
from megatron_grpo.model.sharded import Microbatch, ShardedModel
from megatron_grpo.objective.advantages import completion_advantages
from megatron_grpo.objective.base import Metrics, Objective, Unit, Update
from megatron_grpo.objective.inputs import LossInputs
from megatron_grpo.parallel.world import World
from megatron_grpo.rollout.delivery import deliver
from megatron_grpo.rollout.records import Batch, Group, GroupSummary


@dataclass
class Minibatch:
    """One update's denominators, and this rank's micro-batches of it."""

    update: Update
    learning: int
    """The first this many micro-batches have a gradient. The others are only run forward, for the metrics."""
    flops: tuple[float, float]
    """Of a forward pass on all ranks together: over those micro-batches, and over all."""
    microbatches: list[Microbatch] = field(default_factory=list)
    inputs: list[LossInputs] = field(default_factory=list)


def build_minibatches(
    batch: Batch, beta: float, objective: Objective, job: Job, world: World, model: ShardedModel
) -> list[Minibatch]:
    """Every rank makes the same plan from the summaries, and then fetches the tokens it needs."""
    config, summaries, ranks = job.config, batch.summaries, job.config.parallel.data or 1
    max_length, masked = config.rollout.max_completion_length, config.loss.mask_truncated_completions
    advantages = completion_advantages(summaries, config.advantage, config.reward_weights, max_length)
    if not config.advantage.continuations:  # Else each reasoning step has its own.
        for row, advantage in zip(batch.logged, itertools.chain(*advantages), strict=False):
            row.advantage = float(advantage)
    minibatches, plans, all_units = [], [], dict[Item, Unit]()
    for indices in np.array_split(range(len(summaries)), min(config.optimizer.steps_per_generation, len(summaries))):
        units: dict[Item, Unit] = {}
        for index in indices.tolist():
            kept = {m: each for m, each in enumerate(summaries[index].completions) if not (each.truncated and masked)}
            units |= _items(index, summaries[index], objective.select(kept, advantages[index]))
        lengths = {item: [summaries[item.group].completions[m].length for m in units[item]] for item in units}
        table = np.array(list(lengths.values()), np.int64).reshape(-1, config.loss.objective.compares)
        update = Update(sum(len(summaries[index].completions) for index in indices), table, max_length, beta)
        always = config.loss.router_aux_loss_coef or config.advantage.continuations or config.teacher.path
        idle = set() if always else _forward_only(units, objective)
        learning = [item for item in units if item not in idle]
        first, rest = _plan(learning, job), _plan(sorted(idle), job) if idle else [[]] * ranks
        plans.append([a + b for a, b in zip(first, rest, strict=True)])
        flops = _flops(learning, lengths, job), _flops(list(units), lengths, job)
        minibatches.append(Minibatch(update, len(first[0]), flops))
        all_units |= units

    needs = [{item.group for plan in plans for part in plan[rank] for item in part} for rank in range(ranks)]
    groups = deliver(world, batch.held, [needs[rank] for rank in world.all_gather_object(model.data_rank, int)])
    for minibatch, plan in zip(minibatches, plans, strict=True):
        for part in plan[model.data_rank]:
            microbatch, inputs = _assemble(part, all_units, groups, job, model)
            minibatch.microbatches.append(microbatch)
            minibatch.inputs.append(inputs)
    return minibatches


def pack_probes(groups: Sequence[Group], job: Job, model: ShardedModel) -> list[tuple[Microbatch, LossInputs]]:
    """This rank's micro-batches of groups that every rank holds."""
    units: dict[Item, Unit] = {}
    for index, group in enumerate(groups):
        units |= _items(index, group.summary(), ({member: 0.0} for member in range(len(group.completions))))
    parts = _plan(list(units), job)[model.data_rank]
    return [_assemble(part, units, dict(enumerate(groups)), job, model) for part in parts]


def total_metrics(parts: Iterable[Metrics], model: ShardedModel, world: World) -> dict[str, float]:
    """Add up over tokens, micro-batches and data ranks. `parts` is read only on the ranks that report."""
    sums: Counter[str] = Counter()
    for part in parts if model.reports else ():
        sums.update({name: float(values.sum()) for name, values in part.items()})
    return world.all_reduce(dict(sums))


def _items(group: int, summary: GroupSummary, units: Iterable[Unit]) -> dict[Item, Unit]:
    sizes = [each.length + each.read for each in summary.completions]
    return {Item(group, min(unit), summary.prompt_length, sum(sizes[m] for m in unit)): unit for unit in units}


def _assemble(
    part: Sequence[Item], units: Mapping[Item, Unit], groups: Mapping[int, Group], job: Job, model: ShardedModel
) -> tuple[Microbatch, LossInputs]:
    microbatch, rows = [], []
    for run in by_group(part):
        group = groups[run[0].group]
        own = [(group, group.completions[m], advantage) for item in run for m, advantage in units[item].items()]
        microbatch.append(Packed(group.prompt_ids, [completion for _, completion, _ in own], group.routes))
        rows += own
    return microbatch, LossInputs(rows, job.config.advantage, model.device)


def _forward_only(units: Mapping[Item, Unit], objective: Objective) -> set[Item]:
    """The items without a gradient, where it pays to run them apart from their group."""
    idle = set()
    for group in by_group(list(units)):
        zeros = [item for item in group if not objective.has_gradient(units[item])]
        # Parting a group repeats its prompt's forward pass, and saves backward passes that cost twice as much.
        if len(zeros) == len(group) or 2 * sum(item.cost for item in zeros) > group[0].prompt_length:
            idle.update(zeros)
    return idle


def _plan(items: Sequence[Item], job: Job) -> list[list[list[Item]]]:
    longest, model = job.config.rollout.max_completion_length, job.architecture
    far = sum(flops for window, flops in model.pair_flops.items() if not window or window > longest)
    span = model.token_flops / far if far else math.inf
    return plan_for_layout(items, job.config.parallel, job.config.model.fp8, span)


def _flops(items: Sequence[Item], targets: Mapping[Item, list[int]], job: Job) -> float:
    runs = [(run[0].prompt_length, run, sum(sum(targets[item]) for item in run)) for run in by_group(items)]
    return sum(forward_flops(job.architecture, prompt, [i.length for i in run], n) for prompt, run, n in runs)
