"""One multi-turn rollout: from what the model wrote and the environment answered, to the tokens it reads next."""

from collections.abc import Collection, Generator
from concurrent.futures import Future
from typing import Any, Literal

from megatron_grpo.config import Config
from megatron_grpo.data.rows import Row
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.environment.pool import Answer, EnvironmentPool
from megatron_grpo.errors import InputError
from megatron_grpo.rollout.records import Completion, Group, Turn

Messages = list[dict[str, Any]]
Ending = Literal["stop", "length"]
# It yields a future and gets its result, or yields a turn and gets how the model's reply ended.
Script = Generator[Future[Answer] | Turn, Any, Ending]


class Conversations:
    def __init__(
        self, config: Config, pool: EnvironmentPool, tokenizer: Tokenizer, stop_ids: Collection[int], max_length: int
    ) -> None:
        self.pool, self._tokenizer, self._stop_ids, self._max_length = pool, tokenizer, stop_ids, max_length
        self._max_turns, self._has_tools = config.environment.max_turns, bool(pool.schemas)

    def script(self, key: str, row: Row, group: Group, completion: Completion, max_tokens: int) -> Script:
        """The first turn has the whole prompt. The caller adds each turn, and the model's tokens, to `completion`."""
        if isinstance(row["prompt"], str):
            raise InputError("an environment or tools need prompts that are chat messages: set data.chat: true")
        opening: Answer = yield self.pool.reset(key, row)
        history, completion.failed = _with_text(row["prompt"], opening.text), opening.failed
        rendered = self._tokenizer.render(history)
        turn = Turn(0, self._tokenizer.encode_rendered(rendered), "nothing")
        if len(turn.token_ids) >= self._max_length:
            self.pool.give_up(key, f"with the text from reset, a prompt has {len(turn.token_ids)} tokens")
            turn, completion.failed = Turn(0, self._tokenizer.encode(row["prompt"]), "nothing"), True
        counts = {"environment/turns": 0, "environment/rows": 1, "tools/call_frequency": 0, "tools/failures": 0}
        while True:
            ending: Ending = yield turn
            counts["environment/turns"] += 1
            own = completion.token_ids[turn.start :]
            said = self._tokenizer.decode(own[:-1] if ending == "stop" else own)
            calls = self._tokenizer.tool_calls(own, history) if self._has_tools and ending == "stop" else []
            listed = [{"type": "function", "function": {"name": c.name, "arguments": c.arguments}} for c in calls]
            message: dict[str, Any] = {"role": "assistant", "content": said}
            completion.messages.append(message | {"tool_calls": listed} if calls else message)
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
                {"role": "tool", "name": call.name, "content": result}
                for call, (result, _) in zip(calls, answer.results, strict=False)
            ]
            replies += [] if answer.text is None else [{"role": "user", "content": answer.text}]
            if not (replies or answer.history):
                break
            history = answer.history or [*history, message, *replies]
            before, rendered = rendered, self._tokenizer.render(history)
            turn = self._next_turn(before, said, rendered, len(completion.token_ids), group.prompt_ids)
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

    def _next_turn(self, old: str, said: str, new: str, start: int, prompt_ids: list[int]) -> Turn:
        """The model's tokens stay as they are, unless the environment or the template has changed what lies behind."""
        rest = new.removeprefix(old).lstrip()
        if new.startswith(old) and rest.startswith(said.strip()):
            ids = self._tokenizer.encode_rendered(rest.removeprefix(said.strip()).lstrip())
            if ids and ids[0] in self._stop_ids:  # The model has written that, or one like it.
                return Turn(start, ids[1:])
        return forked(start, self._tokenizer.encode_rendered(new), prompt_ids)


def forked(start: int, ids: list[int], prompt_ids: list[int]) -> Turn:
    """A new row, which shares the group's prompt if it begins with it."""
    if ids[: len(prompt_ids)] == prompt_ids:
        return Turn(start, ids[len(prompt_ids) :], "prompt")
    return Turn(start, ids, "nothing")


def _with_text(prompt: Messages, text: str | None) -> Messages:
    """As in TRL, what `reset` returns is added to the last message."""
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + text}] if text else prompt
