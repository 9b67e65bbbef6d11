"""One multi-turn rollout: from what the model wrote and the environment answered, to the tokens it reads next."""

from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

import numpy as np

from megatron_grpo.data.messages import Message, is_prefilled, with_text_added
from megatron_grpo.data.rows import Row
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.environments.pool import Answer, EnvironmentPool
from megatron_grpo.rollout.environments.turns import TurnReader, forked, new_counts, structured_calls
from megatron_grpo.rollout.records import Completion, FinishReason, Group, Turn

# It yields a future and gets its result, or yields a turn and gets how the model's reply ended.
Script = Generator[Future[Any] | Turn, Any, FinishReason]


class Conversations:
    def __init__(self, pool: EnvironmentPool, turns: TurnReader, max_length: int, max_turns: int) -> None:
        self.pool, self._tokenizer, self._turns, self._max_length = pool, turns.tokenizer, turns, max_length
        self._max_turns, self._has_tools = max_turns, bool(pool.schemas)

    def script(self, key: str, row: Row, group: Group, completion: Completion, max_tokens: int) -> Script:
        """Play one conversation, from its prompt on. The caller adds each turn and each reply to `completion`."""
        if isinstance(row["prompt"], str):
            raise InputError("an environment or tools need prompts that are chat messages: set data.chat: true")
        opening: Answer = yield self.pool.reset(key, row)
        history, completion.failed = row["prompt"], opening.failed
        if opening.text:  # As in TRL, it is added to the last message.
            history = [*history[:-1], with_text_added(history[-1], opening.text)]
        rendered = self._render(key, history)
        turn = Turn(0, self._turns.encode(rendered or ""), "nothing")
        if len(turn.token_ids) >= self._max_length:
            cause = f"with the text from reset, a prompt has {len(turn.token_ids)} tokens (environment.max_length)"
            self.pool.give_up(key, cause)
        if rendered is None or len(turn.token_ids) >= self._max_length:
            turn = Turn(0, np.array(self._tokenizer.encode(row["prompt"]), np.int32), "nothing")
            completion.failed = True
        counts = new_counts()
        while True:
            ending: FinishReason = yield turn
            counts["environment/turns"] += 1
            may_call = self._has_tools and ending == "stop"
            said = self._turns.read(completion.token_ids[turn.start :].tolist(), history, may_call)
            calls, listed = said.reply.calls, structured_calls(said.reply, counts["tools/call_frequency"])
            message: Message = {"role": "assistant", "content": said.text, **({"tool_calls": listed} if calls else {})}
            completion.messages.append(message)
            if ending == "length" or completion.failed:
                break
            spent = counts["environment/turns"] == self._max_turns or len(completion.token_ids) >= max_tokens
            if calls and spent:
                ending = "length"
                break
            answer: Answer = yield self.pool.use_tools(key, calls) if calls else self.pool.step(key, said.text)
            completion.failed = answer.failed
            counts["tools/call_frequency"] += len(calls)
            counts["tools/failures"] += sum(failed for _, failed in answer.results)
            replies = [
                {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": result}
                for call, (result, _) in zip(listed, answer.results, strict=False)
            ]
            replies += [] if answer.text is None else [{"role": "user", "content": answer.text}]
            if not (replies or answer.history):
                break
            message = message | {"content": said.content}
            earlier = history[:-1] if is_prefilled(history) else history
            history = answer.history or [*earlier, message, *replies]
            before, rendered = rendered or "", self._render(key, history)
            if rendered is None:
                completion.failed = True
                break
            start = len(completion.token_ids)
            if (added := self._turns.added(before, said, rendered)) is None:
                turn = forked(start, self._turns.encode(rendered), group.prompt_ids)
            else:
                turn = Turn(start, added)
            if spent or len(turn.context(completion.context(group.prompt_ids), group.prompt_ids)) >= self._max_length:
                ending = "length"
                break
            counts["environment/rows"] += turn.follows != "history"
            completion.messages += replies or history[-1:]
        completion.extras = dict(counts)
        if not completion.failed:
            closing: Answer = yield self.pool.finish(key)
            completion.environment_reward, completion.failed = closing.reward, closing.failed
        return ending

    def _render(self, key: str, history: list[Message]) -> str | None:
        """The conversation as text, or None if the chat template rejects what the environment has made of it."""
        try:
            return self._tokenizer.template.render(history)
        except Exception as error:
            self.pool.give_up(key, f"the chat template rejects the conversation: {error!s:.500}")
            return None
