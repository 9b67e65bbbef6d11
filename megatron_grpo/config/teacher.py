"""The settings of on-policy distillation, and the rules that tie them to other sections.

The teacher is loaded and run in `training.frozen`, and its term is in `objective.teacher`.
"""

from collections.abc import Iterator, Mapping

from megatron_grpo.config.base import Positive, Section
from megatron_grpo.config.objective import ObjectiveSpec
from megatron_grpo.config.sampling import SamplingConfig


class TeacherConfig(Section):
    """This section sets up on-policy distillation, in which a teacher model scores each token that the policy
    samples."""

    path: str | None = None
    """The teacher is this model, which is named as in `model.path`. It may be of any supported family, but must have
    the policy's vocabulary."""
    coef: Positive = 1.0
    """Each token's advantage rises by `coef` x (the teacher's log-prob - the policy's log-prob)."""


def distillation_errors(
    objective: ObjectiveSpec, sampling: SamplingConfig, reward_weights: Mapping[str, float]
) -> Iterator[str]:
    """What a run with a teacher cannot do."""
    if objective.loss_keys:
        yield f"teacher.path adds to the advantages, which {objective.name} does not use"
    if sampling.dynamic and not any(reward_weights.values()):
        yield "sampling.dynamic keeps groups by their rewards, and a teacher alone gives none"
    if sampling.predict and not any(reward_weights.values()):
        yield "sampling.predict chooses prompts by their rewards, and a teacher alone gives none"
