"""One multi-turn rollout: from what the model wrote and the environment answered, to the tokens it reads next."""

from collections.abc import Collection, Generator
from concurrent.futures import Future
from typing import Any

import numpy as np

from megatron_grpo.data.messages import Message, is_prefilled, with_text_added
from megatron_grpo.data.rows import Row
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.data.tool_calls import Reply
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.environments.pool import Answer, EnvironmentPool
from megatron_grpo.rollout.records import Completion, FinishReason, Group, Turn
from megatron_grpo.serialization import Ints

# It yields a future and gets its result, or yields a turn and gets how the model's reply ended.
Script = Generator[Future[Answer] | Turn, Any, FinishReason]


class Conversations:
    def __init__(
        self, pool: EnvironmentPool, tokenizer: Tokenizer, stop_ids: Collection[int], max_length: int, max_turns: int
    ) -> None:
        self.pool, self._tokenizer, self._stop_ids, self._max_length = pool, tokenizer, stop_ids, max_length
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
        turn = Turn(0, self._encode(rendered or ""), "nothing")
        if len(turn.token_ids) >= self._max_length:
            cause = f"with the text from reset, a prompt has {len(turn.token_ids)} tokens (environment.max_length)"
            self.pool.give_up(key, cause)
        if rendered is None or len(turn.token_ids) >= self._max_length:
            turn = Turn(0, np.array(self._tokenizer.encode(row["prompt"]), np.int32), "nothing")
            completion.failed = True
        counts = {"environment/turns": 0, "environment/rows": 1, "tools/call_frequency": 0, "tools/failures": 0}
        while True:
            ending: FinishReason = yield turn
            counts["environment/turns"] += 1
            own = completion.token_ids[turn.start :].tolist()
            closed = own[-1] in self._stop_ids  # Else a stop string or a limit has ended the turn.
            said = self._tokenizer.decode(own[:-1] if closed else own)
            own += [] if closed else [self._tokenizer.end_id or min(self._stop_ids)]
            may_call = self._has_tools and ending == "stop"
            reply = self._tokenizer.read_reply(own, history) if may_call else Reply(said, [])
            calls, listed = reply.calls, _structured(reply, counts["tools/call_frequency"])
            message: Message = {"role": "assistant", "content": said, **({"tool_calls": listed} if calls else {})}
            completion.messages.append(message)
            if ending == "length" or completion.failed:
                break
            spent = counts["environment/turns"] == self._max_turns or len(completion.token_ids) >= max_tokens
            if calls and spent:
                ending = "length"
                break
            answer: Answer = yield self.pool.use_tools(key, calls) if calls else self.pool.step(key, said)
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
            structured = bool(calls) and self._tokenizer.template.shows_calls
            message = message | {"content": reply.text if structured else self._tokenizer.opening(history) + said}
            earlier = history[:-1] if is_prefilled(history) else history
            history = answer.history or [*earlier, message, *replies]
            before, rendered = rendered or "", self._render(key, history)
            if rendered is None:
                completion.failed = True
                break
            start = len(completion.token_ids)
            if (added := self._added(before, said, rendered, structured, closed)) is None:
                turn = forked(start, self._encode(rendered), group.prompt_ids)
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

    def _encode(self, text: str) -> Ints:
        return np.array(self._tokenizer.encode_rendered(text), np.int32)

    def _render(self, key: str, history: list[Message]) -> str | None:
        """The conversation as text, or None if the chat template rejects what the environment has made of it."""
        try:
            return self._tokenizer.template.render(history)
        except Exception as error:
            self.pool.give_up(key, f"the chat template rejects the conversation: {error!s:.500}")
            return None

    def _added(self, old: str, said: str, new: str, structured: bool, closed: bool) -> Ints | None:
        """The tokens after the model's own. None if the environment or the template has changed what is behind.

        A template writes structured calls in a layout of its own. That is no change: the model's tokens stay.
        """
        if not new.startswith(old):
            return None
        rest = new.removeprefix(old).lstrip()
        if structured and ("</think>" in rest or "</think>" not in said):
            ids = self._encode(rest)
            return next((ids[place + closed :] for place, token in enumerate(ids) if token in self._stop_ids), None)
        ids = self._encode(rest.removeprefix(said.strip()).lstrip())
        # If it has `closed` its turn, the model has written that end token, or one like it.
        return ids[int(closed) :] if rest.startswith(said.strip()) and len(ids) and ids[0] in self._stop_ids else None


def _structured(reply: Reply, earlier: int) -> list[dict[str, Any]]:
    """The calls as templates take them. Mistral's insist on ids of nine letters and digits."""
    calls = enumerate(reply.calls, start=earlier + 1)
    named = [(call.id or f"call{n % 10**5:05}", {"name": call.name, "arguments": call.arguments}) for n, call in calls]
    return [{"id": name, "type": "function", "function": function} for name, function in named]


def forked(start: int, ids: Ints, prompt_ids: Ints) -> Turn:
    """A turn that starts a new sequence. It shares the group's prompt if it begins with it."""
    if np.array_equal(ids[: len(prompt_ids)], prompt_ids):
        return Turn(start, ids[len(prompt_ids) :], "prompt")
    return Turn(start, ids, "nothing")
