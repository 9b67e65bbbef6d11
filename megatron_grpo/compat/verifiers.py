"""The private names of verifiers."""

from concurrent.futures import Executor

from megatron_grpo.config.extras import import_extra


def registered_executors() -> list[Executor]:
    """The pools that rubrics and environments have made. No public function lists them."""
    registry = import_extra("verifiers.utils.thread_utils", "verifiers")._executor_registry
    return [executor for executor, _ in registry.values()]
