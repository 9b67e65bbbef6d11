"""A micro-batch's sequences as a prefix tree, in which tokens that they begin with stand once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from megatron_grpo.model.packing.images import image_runs, marks_and_steps
from megatron_grpo.records import NO_IDS, Completion, Image, Prompt, TokenSequence
from megatron_grpo.serialization import Ints, Routes

BLOCK = 16
"""The fewest tokens that are split off to be shared."""
_PAYING_SHARE = 1 / 16


def pays(shared: int, tokens: float) -> bool:
    """Whether to split a prefix off a sequence with `tokens` in all. Each then takes one more attention call."""
    return shared >= max(BLOCK, _PAYING_SHARE * tokens)


def leading_true(flags: np.ndarray) -> int:
    """The number of flags before the first false one."""
    if flags.all():
        return len(flags)
    return int(flags.argmin())


class PackedGroup(NamedTuple):
    """A group, or the part of one that is in a micro-batch."""

    prompt: Prompt
    completions: Sequence[Completion]
    stem: int = 0
    """The plan counts on sharing this many of the prompt's first tokens with other groups."""
    suppressed_ids: Sequence[int] = ()
    """As in `Group`."""
    unread_images: Sequence[Image] = ()
    """For the memory trial: images that are encoded though no token reads them."""

    def images(self) -> Iterator[Image]:
        """Those of the prompt and of its completions' turns."""
        yield from self.prompt.images
        yield from self.unread_images
        for completion in self.completions:
            for turn in completion.turns:
                yield from turn.images


class Run(NamedTuple):
    """Consecutive input tokens, with all that the model reads of them. Tokens are shared only if all of it is equal."""

    ids: Ints
    position_ids: Ints
    """With three axes, those in time."""
    routes: Routes | None = None
    marks: np.ndarray | None = None
    """[tokens] Which image's feature each token reads: see `images.py`. None where all are text."""

    @classmethod
    def of(cls, prompt: Prompt) -> "Run":
        if not prompt.images:
            return cls(prompt.token_ids, prompt.position_ids, prompt.routes)
        marks, steps = marks_and_steps(prompt.token_ids, prompt.images)
        skipped = np.cumsum(1 - steps, dtype=np.int32) - (1 - steps)
        return cls(prompt.token_ids, prompt.position_ids - skipped, prompt.routes, marks)

    @classmethod
    def of_inputs(cls, sequence: TokenSequence, first_position: int) -> "Run":
        """All of a completion's sequence but its last token, which predicts nothing."""
        ids = sequence.token_ids
        if not sequence.images:
            position_ids = np.arange(first_position, first_position + len(ids), dtype=np.int32)
            return cls(ids, position_ids).cut(0, -1)
        marks, steps = marks_and_steps(ids, sequence.images, written=sequence.places)
        position_ids = first_position + np.cumsum(steps, dtype=np.int32) - steps
        return cls(ids, position_ids, marks=marks).cut(0, -1)

    def cut(self, start: int, stop: int | None = None) -> "Run":
        routes = None if self.routes is None else self.routes[start:stop]
        marks = None if self.marks is None else self.marks[start:stop]
        return Run(self.ids[start:stop], self.position_ids[start:stop], routes, marks)

    def past_image(self, tokens: int) -> int:
        """`tokens`, or if a cut there would part an image's run of tokens, the end of that run."""
        return self._image_around(tokens).stop

    def before_image(self, tokens: int) -> int:
        """`tokens`, or if a cut there would part an image's run of tokens, the start of that run."""
        return self._image_around(tokens).start

    def _image_around(self, cut: int) -> range:
        if self.marks is not None:
            for run in image_runs(self.marks):
                if run.start < cut < run.stop:
                    return run
        return range(cut, cut)

    def key(self) -> bytes:
        """Equal for equal runs."""
        key = self.ids.tobytes() + self.position_ids.tobytes()
        if self.routes is not None:
            key += self.routes.astype(np.int16).tobytes()
        if self.marks is not None and self.marks.any():
            key += self.marks.tobytes()
        return key

    def common(self, other: "Run") -> int:
        """The number of first tokens that both have."""
        mine = self.cut(0, len(other.ids))
        theirs = other.cut(0, len(self.ids))
        same = (mine.ids == theirs.ids) & (mine.position_ids == theirs.position_ids)
        if mine.routes is not None and theirs.routes is not None:
            same &= (mine.routes == theirs.routes).all((1, 2))
        my_marks = 0 if mine.marks is None else mine.marks
        their_marks = 0 if theirs.marks is None else theirs.marks
        same &= my_marks == their_marks
        # Routes may differ within an image. Its tokens stay in one node, as they may all attend to each other.
        return mine.before_image(leading_true(same))


@dataclass(eq=False)
class Node:
    run: Run
    parent: "Node | None"
    number: int
    """Siblings of the same height stand in the row in this order."""
    latest: "dict[bytes, Node]" = field(default_factory=dict)
    """Its latest child with each first block."""

    def path(self) -> "list[Node]":
        """The nodes from the root's child down to this one."""
        nodes = []
        node = self
        while node.parent:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Branch(NamedTuple):
    """One of a completion's sequences."""

    start: Node
    """The node after which its own tokens begin: the prompt's last, or the root."""
    end: Node
    places: Ints
    """Where the model's own tokens stand among those."""


class PrefixTree:
    """The input tokens of a micro-batch's sequences, in which each shared prefix is one node.

    A prompt is computed once for all its completions. So are a system prompt that several groups begin with, and the
    first turns of conversations that fork later.
    """

    def __init__(self, groups: Sequence[PackedGroup]) -> None:
        self._root = Node(Run(NO_IDS, NO_IDS), None, 0)
        self._nodes: list[Node] = []
        self.prompts: list[tuple[Node, int]] = []
        """Each group's last node of the prompt, and the number of its completions."""
        self.branches: list[Branch] = []
        self.unshared = 0
        """The input tokens that there would be if each sequence stood alone."""

        stem_ends: dict[bytes, Node] = {}
        for group in groups:
            prompt = Run.of(group.prompt)
            completion_tokens = sum(len(completion.token_ids) for completion in group.completions)
            stem = prompt.cut(0, prompt.past_image(group.stem))
            stem_key = stem.key()
            if stem_key not in stem_ends:
                stem_ends[stem_key] = self._add(self._root, stem, completion_tokens)
            prompt_end = self._add(stem_ends[stem_key], prompt.cut(len(stem.ids)), completion_tokens)
            self.prompts.append((prompt_end, len(group.completions)))
            next_position = _position_after(group.prompt)
            for completion in group.completions:
                self._add_completion(completion, prompt_end, group.prompt, next_position)
        self.tokens = sum(len(node.run.ids) for node in self._nodes)

    def depth_first(self) -> Iterator[Node]:
        """Each node, and then all below it. The highest child is first, so that a trunk's tokens stand together."""
        heights: dict[Node, int] = defaultdict(int)
        for node in self._nodes:
            for height, ancestor in enumerate(reversed(node.path())):
                heights[ancestor] = max(heights[ancestor], height)

        # Each list is in reverse order, since nodes are taken from the end.
        children = defaultdict(list)
        for node in sorted(self._nodes, key=lambda node: (heights[node], -node.number)):
            children[node.parent].append(node)

        waiting = children[self._root]
        while waiting:
            node = waiting.pop()
            yield node
            waiting += children[node]

    def _add_completion(self, completion: Completion, prompt_end: Node, prompt: Prompt, next_position: int) -> None:
        inputs_done = 0
        for sequence in completion.branches():
            start = prompt_end if sequence.after_prompt else self._root
            inputs = Run.of_inputs(sequence, next_position if sequence.after_prompt else 0)
            length = len(inputs.ids)
            if prompt.routes is not None and completion.routes is not None:
                inputs = inputs._replace(routes=completion.routes[inputs_done : inputs_done + length])

            end = self._add(start, inputs, below=0)
            self.branches.append(Branch(start, end, sequence.places))
            inputs_done += length
            self.unshared += length
            if sequence.after_prompt and len(sequence.token_ids):
                self.unshared += len(prompt.token_ids)

    def _add(self, node: Node, run: Run, below: int) -> Node:
        """Put tokens after a node, and return the node that they end with. `below` more will follow them."""
        while len(run.ids):
            first_block = run.cut(0, BLOCK).key()
            child = node.latest.get(first_block)
            common = child.run.common(run) if child else 0
            if child and common == len(child.run.ids):
                next_node = child
            elif child and pays(common, len(run.ids) + below):
                next_node = self._split(node, child, common)
            else:
                next_node = self._new(run, node, len(self._nodes))
            node.latest[first_block] = next_node
            node = next_node
            run = run.cut(len(next_node.run.ids))
        return node

    def _split(self, parent: Node, node: Node, tokens: int) -> Node:
        """Make a node's first tokens a new node above it, and return that. Sequences still end with the same object."""
        upper = self._new(node.run.cut(0, tokens), parent, node.number)
        node.run = node.run.cut(tokens)
        node.parent = upper
        upper.latest[node.run.cut(0, BLOCK).key()] = node
        return upper

    def _new(self, run: Run, parent: Node, number: int) -> Node:
        node = Node(run, parent, number)
        self._nodes.append(node)
        return node


def _position_after(prompt: Prompt) -> int:
    """The position of a completion's first token."""
    if not prompt.images:
        return prompt.next_position
    _, steps = marks_and_steps(prompt.token_ids, prompt.images)
    return prompt.next_position - int((1 - steps).sum())
