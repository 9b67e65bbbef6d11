"""Settings: the optimizer, checkpoints and profiling."""

from typing import Literal

from megatron_grpo.config.base import BelowOne, Count, Natural, NonNegative, Positive, Section, Share


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    learning_rate: NonNegative = 1e-6
    """The peak learning rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """The course after warm-up. `linear` and `cosine` end at `min_lr`."""
    min_lr: NonNegative = 0.0
    """The least learning rate, toward which the schedule falls."""
    warmup_steps: Natural = 0
    """Optimizer updates over which the rate rises from 0, with every schedule."""
    warmup_ratio: Share = 0.0
    """In place of `warmup_steps`: this share of all updates, rounded up."""
    adam_beta1: BelowOne = 0.9
    """Decay of the first moment."""
    adam_beta2: BelowOne = 0.999
    """Decay of the second moment."""
    adam_epsilon: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay. Norms and biases get none."""
    max_grad_norm: NonNegative = 1.0
    """Clip the gradient to this norm. 0 switches clipping off."""
    steps_per_generation: Count = 1
    """Mini-batches of whole groups in a step's batch, each with an update of its own."""
    num_iterations: Count = 1
    """Passes over those mini-batches."""


class CheckpointConfig(Section):
    """Checkpoints. A run also saves after its last step, and when it is told to stop."""

    save: bool = True
    """Write checkpoints. Without them a run cannot resume."""
    save_steps: Count | None = None
    """Save at this interval of rollout steps."""
    save_minutes: Positive | None = 30.0
    """Save after a step that ends this long after the last save."""
    keep: Count | None = 2
    """The newest checkpoints to keep. `null` keeps all. Unset, a resumed run keeps its own value."""
    keep_best: bool = False
    """Also save and keep the step with the highest `eval/reward`. Unset, a resumed run keeps its own value."""
    background: bool = True
    """Copy the state to host memory, and write it while training goes on."""
    time_limit_minutes: Positive | None = None
    """Save and stop in time for this limit, counted from the job's start. Default: SLURM's, where it is known."""
    margin_minutes: NonNegative = 5.0
    """Time to leave before that limit, beyond what the longest step and save so far would take."""


class ProfileConfig(Section):
    """Measuring speed."""

    steps: list[Count] = []
    """Record a torch.profiler trace of these steps, in `profile/`."""
    ranks: list[Natural] = [0]
    """The ranks that record it."""
    peak_tflops: Positive | None = None
    """One device's rate, of which `speed/mfu` is a share. Default: as published for the GPU, or else measured."""
