"""How far a smaller token budget can save memory."""

from megatron_grpo.config import Config


def least_useful_budget(config: Config, context: int) -> int:
    """Below this `parallel.max_tokens_per_microbatch`, a run's largest micro-batch surely gets no smaller.

    A sequence is never split, so the longest one sets the floor. This counts only the tokens that the settings promise
    it: the prompts may raise the true floor, and with a rollout file or rows of data, the settings promise nothing.
    `context` is the model's.
    """
    if not config.generates:
        return 1
    if config.environment.active:
        return max(1, min(context, config.environment.max_length) - 1)

    # A prompt has at least one token, and a completion's last token is no input.
    completion_inputs = config.rollout.max_completion_length - 1
    return 1 + config.loss.objective.compares * completion_inputs
