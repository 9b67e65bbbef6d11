"""Run a conversation with a real partner and no engine. The test writes the model's turns."""

import contextlib
import itertools
import json
import shutil
from concurrent.futures import Future
from dataclasses import dataclass, field

from megatron_grpo.engine.request import GenerationRequest, StopStrings
from megatron_grpo.environments.scheduler import Conversations
from megatron_grpo.environments.start import start_partners
from megatron_grpo.environments.turns import TurnReader
from megatron_grpo.records import NO_IDS, Completion, Group
from tests.support.runs import make_completion, make_config

# A whole tool call without a space, so that it can be one word of a tiny model.
CALL = '<tool_call>{"name":"double","arguments":{"x":%s}}</tool_call>'
FIRST_WORD = 170
_KEYS = itertools.count()


def user(content):
    return [{"role": "user", "content": content}]


def with_words(model, folder, words):
    """A copy of a tiny model, in which the tokens from `FIRST_WORD` on are these words."""
    shutil.copytree(model, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for token, word in enumerate(words, start=FIRST_WORD):
        vocabulary[word] = vocabulary.pop(str(token))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def template_with_tools(model):
    """A tiny model's chat template, with the names of the tools in front."""
    names = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
    return names + (model / "chat_template.jinja").read_text()


def open_pool(environment, notify=print, outages=None, images=None, **sections):
    """A context manager for the pool that these settings name."""
    config = make_config(environment={"workers": 1} | environment, **sections)
    return contextlib.closing(start_partners(config.environment, config.workers, notify, outages, images=images))


@dataclass
class Played:
    completion: Completion
    group: Group
    contexts: list = field(default_factory=list)
    """For each turn, the ids that the model read."""
    images: list = field(default_factory=list)
    """The images among them."""
    replies: list = field(default_factory=list)
    """And the ids that it wrote."""
    finish_reason: str | None = None
    failure: str | None = None


def play(pool, tokenizer, row, texts, max_length=4096, max_turns=8, max_tokens=999, placeholders=None):
    """Run one conversation, against a model that would write these texts. A list's pieces are encoded apart."""
    completion = Completion.started()
    group = Group(1, NO_IDS, [completion])
    played = Played(completion, group)
    reader = TurnReader(tokenizer, {tokenizer.end_id}, placeholders)
    conversations = Conversations(pool, reader, max_length, max_turns)
    script = conversations.script(f"played/{next(_KEYS)}", row, group, 0, max_tokens)
    texts = iter(texts)
    result = None
    while True:
        try:
            needed = script.send(result)
        except StopIteration as end:
            played.finish_reason, played.failure = end.value
            return played
        if isinstance(needed, Future):
            result = needed.result(120)
            continue

        completion.turns.append(needed.turn)
        context = completion.context(NO_IDS)
        ids, result = _write(tokenizer, next(texts, "No text is left."), context, needed.limits)
        completion.extend(make_completion(ids))
        played.contexts.append(context.tolist())
        played.images.append(completion.context_images([]))
        played.replies.append(ids)


def _write(tokenizer, text, context, limits):
    """As the engine does: the text's tokens up to a stop string or the limit, and why they end."""
    request = GenerationRequest("", 0, context[-1:].tolist())
    stop = StopStrings(limits.stop, tokenizer.decode) if limits.stop else None
    pieces = [text] if isinstance(text, str) else text
    ids = [token for piece in pieces for token in tokenizer.encode_rendered(piece)]
    for token in [*ids, tokenizer.end_id]:
        request.ids.append(token)
        if token == tokenizer.end_id or (stop and request.ends_in(stop)):
            return request.ids, "stop"
        if len(request.ids) == limits.max_tokens:
            return request.ids, "length"
