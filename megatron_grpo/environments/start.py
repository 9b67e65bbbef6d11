"""Start the kind of partner that the settings name, and check that the chat template can serve it."""

from collections.abc import Callable
from typing import Any

from megatron_grpo.config.rollout import EnvironmentConfig, WorkerSettings
from megatron_grpo.data.template import tool_probe
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.environments.agents.supervisor import Agents
from megatron_grpo.environments.given_images import ImageSupport
from megatron_grpo.environments.pool import PartnerPool
from megatron_grpo.environments.tools.client import Environments
from megatron_grpo.environments.turns import shows_tools
from megatron_grpo.errors import InputError
from megatron_grpo.runtime.outages import Outages


def start_partners(
    settings: EnvironmentConfig,
    workers: WorkerSettings,
    notify: Callable[[str], None],
    outages: Outages | None = None,
    has_worked: bool = False,
    images: ImageSupport | None = None,
) -> PartnerPool:
    """Load the user's agent, or else the environment and its tools, in worker processes.

    If an earlier job `has_worked` with these settings, a service that is down meanwhile is waited for.
    """
    outages = outages or Outages()
    if settings.agent:
        return Agents(settings, workers, notify, outages, has_worked, images)
    return Environments(settings, workers, outages, has_worked, images)


def check_template(tokenizer: Tokenizer, settings: EnvironmentConfig, schemas: list[dict[str, Any]]) -> None:
    """Refuse now a chat template that would fail in every conversation. `tokenizer` has the tools of `schemas`."""
    if settings.agent:
        try:
            tokenizer.template.render(tool_probe()[:1])
        except Exception as error:
            raise InputError(f"an agent needs a chat template that shows a user's message: {error}") from None

    if schemas:
        try:
            shown = shows_tools(tokenizer, schemas)
        except Exception as error:
            raise InputError(
                f"the chat template cannot show a tool's result ({error}): set data.chat_template"
            ) from None
        if not shown:
            raise InputError(
                "the chat template does not show the model its tools and their results: set data.chat_template"
            )
