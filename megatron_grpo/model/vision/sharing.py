"""Which rank encodes which image, and in which batch. Only the images' sizes are needed."""

from collections.abc import Iterable, Sequence

from megatron_grpo.config.model import ParallelConfig
from megatron_grpo.families.parts.vision import Vision
from megatron_grpo.records import Image

FEATURE_BYTES_ON_DEVICE = 2**30
"""The most that an update's features and their gradients take on a device. More than that wait in host memory."""


def feature_bytes(vision: Vision, tokens: int, hidden: int, number_bytes: int) -> int:
    """Of the features of so many tokens, together with their gradients in float32."""
    return tokens * (1 + vision.deepstack) * hidden * (number_bytes + 4)


def keeps_activations(vision: Vision, parallel: ParallelConfig, prompt_tokens: int) -> bool:
    """Whether the tower keeps them while the language model runs, given a data rank's most in an update.

    That spares one batch a second forward pass. It is worth the memory only where a rank has no more than one.
    """
    return prompt_tokens * vision.patches_per_token <= parallel.max_tokens_per_microbatch * parallel.model_ranks


def distinct(images: Iterable[Image]) -> list[Image]:
    """Each image once, in the order in which they first come."""
    return list(dict.fromkeys(images))


def deal_images(
    images: Sequence[Image], ranks: int, candidates: Sequence[Sequence[int]] | None = None
) -> list[list[Image]]:
    """Each rank's images, of about equal tokens. The largest go first, each to the rank that has least so far.

    `candidates` are, for each image, the ranks that may take it. By default all may.
    """
    shares: list[list[Image]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for number in sorted(range(len(images)), key=lambda number: -images[number].tokens):
        allowed = range(ranks) if candidates is None else candidates[number]
        rank = min(allowed, key=loads.__getitem__)
        shares[rank].append(images[number])
        loads[rank] += images[number].tokens
    return shares


def in_batches(images: Sequence[Image], token_budget: int) -> list[list[Image]]:
    """Runs of the images that have at most `token_budget` tokens, or else only one image."""
    batches: list[list[Image]] = []
    room = 0
    for image in images:
        if image.tokens > room:
            batches.append([])
            room = token_budget
        batches[-1].append(image)
        room -= image.tokens
    return batches
