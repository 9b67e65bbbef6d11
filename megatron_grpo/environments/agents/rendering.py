"""Put an agent's call through the chat template, with the tools and the variables that the call brings."""

import functools
import json
from collections.abc import Callable

from megatron_grpo.data.messages import Message
from megatron_grpo.data.template import tool_probe
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.environments.agents.protocol import ChatRequest, Refusal
from megatron_grpo.environments.given_images import ContentError
from megatron_grpo.environments.placeholders import Rendered
from megatron_grpo.environments.turns import TurnReader, shows_tools

_CACHED_TOKENIZERS = 64


class CallRenderer:
    """Serves all of a replica's agents, which mostly send the same tools, so that each set is tried out once."""

    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._configured = functools.lru_cache(_CACHED_TOKENIZERS)(self._configure)

    def render(self, reader: TurnReader, request: ChatRequest, messages: list[Message]) -> tuple[TurnReader, Rendered]:
        """A copy of `reader` with the request's tools and variables, and what it makes of `messages`."""
        try:
            tools_and_variables = json.dumps(reader.escaped([request.tools, request.variables]))
            reader = reader._replace(tokenizer=self._configured(reader.tokenizer, tools_and_variables))
            return reader, reader.render(messages)
        except ContentError as error:
            raise Refusal(str(error)) from None
        except Exception as error:
            raise Refusal(f"the chat template rejects this call: {error!s:.500}") from None

    def _configure(self, tokenizer: Tokenizer, tools_and_variables: str) -> Tokenizer:
        """The tools and variables come as JSON, so that the result can be cached."""
        tools, variables = json.loads(tools_and_variables)

        question = tool_probe()[:1]
        for name, value in variables.items():
            without_variable = tokenizer.template.render(question)
            tokenizer = tokenizer.with_variables({name: value})
            if tokenizer.template.render(question) == without_variable:
                self._notify(f"The agent's calls set {name!s:.60}, which leaves a question's prompt as it was")

        if tools:
            tokenizer = tokenizer.with_tools(tools)
            if not shows_tools(tokenizer, tools):
                raise ValueError("it does not show the model its tools: set data.chat_template")
        return tokenizer
