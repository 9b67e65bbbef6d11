"""A supervised objective's evaluation: its loss on batches that are not trained on."""

from collections import Counter
from collections.abc import Iterable

from megatron_grpo.model.sharded import ShardedModel
from megatron_grpo.objective.base import load_objective
from megatron_grpo.parallel.world import World
from megatron_grpo.records import Batch
from megatron_grpo.training.minibatch import Batcher
from megatron_grpo.training.totals import total_metrics


def held_out_loss(batches: Iterable[Batch], model: ShardedModel, batcher: Batcher, world: World) -> dict[str, float]:
    """The objective's loss and metrics under the prefix `eval/`, in which each token counts the same."""
    objective = load_objective(batcher.objective.settings)  # A new one, so that training's keeps its state.
    sums: Counter[str] = Counter()
    tokens = 0
    prompts = 0
    for batch in batches:
        prompts += len(batch.summaries)
        for minibatch in batcher.minibatches(batch, beta=0, step=0):
            parts = []
            for inputs, scores in minibatch.with_inputs(model.score(minibatch.microbatches)):
                loss, terms = objective.loss(minibatch.update, inputs, scores)
                parts.append({"loss": loss, **terms})
            means = total_metrics(parts, model, world)
            sums.update({name: mean * minibatch.update.tokens for name, mean in means.items()})
            tokens += minibatch.update.tokens

    metrics = {f"eval/{name}": total / max(1, tokens) for name, total in sums.items()}
    return {"eval/prompts": prompts} | metrics
