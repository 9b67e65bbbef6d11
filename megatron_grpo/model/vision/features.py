"""The images' features for one pass of the language model over some micro-batches, and their way back to the tower.

The tower runs before the pipeline and after it, and not inside it. The ranks that hold one copy of the language model,
over all its tensor, context and pipeline ranks, share the images out, and send each other the features. So:

- An image is encoded once, however many completions and micro-batches read it, and on only one rank.
- No pipeline stage has more work than the others, and any stage can read features, as Qwen3-VL's first layers do.
- A micro-batch without images takes no other path through the pipeline, so no rank can wait for another in vain.

The language model's backward passes add up each feature's gradient. The tower's backward pass then starts from that.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_grpo.model.packing.images import ImageTokens
from megatron_grpo.model.packing.row import to_device
from megatron_grpo.model.vision.sharing import FEATURE_BYTES_ON_DEVICE, deal_images, feature_bytes, in_batches
from megatron_grpo.model.vision.tower import Tower
from megatron_grpo.records import Image
from megatron_grpo.runtime import activity


class Encoders(NamedTuple):
    """How one rank's tower works with those of the other ranks that hold the same copy of the language model."""

    tower: Tower
    group: dist.ProcessGroup
    patch_budget: int
    """The tower takes images in batches of at most this many patches. A larger image is a batch of its own."""
    recompute: bool
    """The tower keeps as few activations as it can."""
    keeps_activations: bool
    """Those of its first batch stay while the language model runs. All others are computed again."""
    reads_features: bool
    """Whether any of this rank's layers do."""
    gives_gradients: bool
    """False where another tensor rank has the same tokens, and so the same gradients."""


class ImageFeatures:
    """Encodes images when it is made. All ranks of the `Encoders` make the same calls, with the same images."""

    def __init__(self, encoders: Encoders, images: Sequence[Image], with_gradients: bool) -> None:
        """Of each image, at least one rank must have the file."""
        self._encoders = encoders
        self._tower = encoders.tower
        self._rank = encoders.group.rank()
        self._with_gradients = with_gradients and bool(self._tower.trained())
        self._feature_shape = (1 + self._tower.vision.deepstack, self._tower.hidden)

        # An update may have thousands of images. Their features then wait in host memory.
        tokens = sum(image.tokens for image in images)
        needed = feature_bytes(self._tower.vision, tokens, self._tower.hidden, self._tower.dtype.itemsize)
        self._store = self._tower.device if needed <= FEATURE_BYTES_ON_DEVICE else torch.device("cpu")
        self._features: dict[Image, Tensor] = {}
        self._gradients: dict[Image, Tensor] = {}
        self._with_graph: Tensor | None = None
        """This rank's first batch of features, if its activations are kept for the backward pass."""

        keeps_first = self._with_gradients and encoders.keeps_activations
        self._waves = self._plan(images)
        for number, wave in enumerate(self._waves):
            self._prepare(number)
            self._prepare(number + 1)
            self._encode(wave, keeps_graph=keeps_first and number == 0)

    def select(self, tokens: Sequence[ImageTokens], own: range) -> tuple[Tensor, Tensor] | None:
        """For the `own` run of a pack's tokens: [n] the places in it of images' tokens, and [n, levels, h] features.

        None where this rank reads none.
        """
        if not self._encoders.reads_features:
            return None
        selected = []
        for image, rows, indices in tokens:
            is_own = (own.start <= rows) & (rows < own.stop)
            if is_own.any():
                selected.append(ImageTokens(image, rows[is_own] - own.start, indices[is_own]))
        if not selected:
            return None

        parts = [self._features[each.image][to_device(self._store, each.indices)] for each in selected]
        features = torch.cat(parts).to(self._tower.device, non_blocking=True)
        if self._with_gradients and self._encoders.gives_gradients:
            features.requires_grad_().register_hook(functools.partial(self._add_gradient, selected))
        rows = np.concatenate([each.rows for each in selected])
        return to_device(self._tower.device, rows), features

    def backward(self) -> None:
        """Take the features' gradients through the tower, and add the results to `Tower.gradients`."""
        self._features.clear()
        if not self._with_gradients:
            return
        if self._with_graph is None:
            self._prepare(0)
        for number, wave in enumerate(self._waves):
            activity.advance()
            self._prepare(number + 1)
            own_gradient = None
            for rank, batch in enumerate(wave):
                if not batch:
                    continue
                gradient = torch.cat([self._take_gradient(image) for image in batch])
                if len(wave) > 1:
                    dist.reduce(gradient, group=self._encoders.group, group_dst=rank)
                if rank == self._rank:
                    own_gradient = gradient
            if own_gradient is not None:
                self._backpropagate(wave[self._rank], own_gradient)

    def _plan(self, images: Sequence[Image]) -> list[tuple[list[Image], ...]]:
        """Waves, in each of which every rank encodes one batch of images, which may be empty."""
        group = self._encoders.group
        has_file = torch.tensor([bool(image.data) for image in images], dtype=torch.uint8, device=self._tower.device)
        by_rank = [torch.empty_like(has_file) for _ in range(group.size())]
        dist.all_gather(by_rank, has_file, group=group)
        holders = [np.flatnonzero(flags).tolist() for flags in torch.stack(by_rank, 1).cpu().numpy()]

        token_budget = self._encoders.patch_budget // self._tower.vision.patches_per_token
        shares = deal_images(images, group.size(), holders)
        return list(itertools.zip_longest(*(in_batches(share, token_budget) for share in shares), fillvalue=[]))

    def _prepare(self, wave: int) -> None:
        if wave < len(self._waves):
            self._tower.prepare(self._waves[wave][self._rank])

    def _encode(self, wave: tuple[list[Image], ...], keeps_graph: bool) -> None:
        activity.advance()
        own_batch = wave[self._rank]
        if own_batch:
            recompute = self._recomputes(own_batch)
            with torch.set_grad_enabled(keeps_graph):
                own_features = self._tower.encode(own_batch, recompute=recompute and keeps_graph)
            if keeps_graph:
                self._with_graph = own_features

        for rank, batch in enumerate(wave):
            if not batch:
                continue
            tokens = [image.tokens for image in batch]
            if rank == self._rank:
                features = own_features.detach()
            else:
                shape = (sum(tokens), *self._feature_shape)
                features = torch.empty(shape, dtype=self._tower.dtype, device=self._tower.device)
            if len(wave) > 1:
                dist.broadcast(features, group=self._encoders.group, group_src=rank)
            if self._encoders.reads_features:
                self._features.update(zip(batch, features.to(self._store).split(tokens), strict=True))

    def _backpropagate(self, batch: list[Image], gradient: Tensor) -> None:
        """Activations that were not kept are computed again now, so that memory holds those of only one batch."""
        features = self._with_graph
        self._with_graph = None
        if features is None:
            features = self._tower.encode(batch, recompute=self._recomputes(batch))
        self._tower.backward(features, gradient)

    def _recomputes(self, batch: list[Image]) -> bool:
        patches = sum(image.tokens for image in batch) * self._tower.vision.patches_per_token
        return self._encoders.recompute or patches > self._encoders.patch_budget

    def _add_gradient(self, selected: list[ImageTokens], gradient: Tensor) -> None:
        parts = gradient.to(self._store).float().split([len(each.rows) for each in selected])
        for (image, _, indices), part in zip(selected, parts, strict=True):
            if image not in self._gradients:
                self._gradients[image] = part.new_zeros(image.tokens, *self._feature_shape)
            self._gradients[image].index_add_(0, to_device(self._store, indices), part)

    def _take_gradient(self, image: Image) -> Tensor:
        """[its tokens, levels, h] This rank's part of an image's gradient, on the device."""
        gradient = self._gradients.pop(image, None)
        if gradient is None:
            return torch.zeros(image.tokens, *self._feature_shape, dtype=torch.float32, device=self._tower.device)
        return gradient.to(self._tower.device)
