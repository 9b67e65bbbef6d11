"""Find out whether a row can be used, and how many tokens its prompt has, by tokenising it."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from megatron_grpo.data.images import ImageError, each_image, references
from megatron_grpo.data.rows import Row
from megatron_grpo.data.targets import TargetEncoder
from megatron_grpo.data.tokenizer import Tokenizer
from megatron_grpo.errors import InputError
from megatron_grpo.images.decoding import read_image
from megatron_grpo.records import Image
from megatron_grpo.runtime import activity

_READING_THREADS = 4
# Sizes at which a processor gives as many tokens as it ever does, or nearly.
_HUGE_SIZES = ((8900, 8900), (17800, 4450))


class Size(msgspec.Struct, array_like=True):
    """What tokenising a row shows."""

    prompt_tokens: int = 0
    cut: bool = False
    """Whether a limit cuts a completion that the row brings."""
    largest_image: tuple[int, int, int] = (0, 0, 0)
    """The tokens, the width and the height of its image with the most tokens."""
    fault: str = ""
    """Why the row cannot be used."""
    bad_image: bool = False
    """Whether that is the fault of an image."""


class RowMeasurer:
    """Tokenises rows as the run will, and keeps only their sizes."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, encoder: TargetEncoder | None) -> None:
        """There is an `encoder` if the rows bring their own completions."""
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._encoder = encoder
        self.expects_images = False
        """Whether the data has any. Among text alone, a placeholder is a token like any other."""

    def size(self, row: Row) -> Size:
        return self._size(row, self._read_images(row))

    def sizes(self, rows: Sequence[Row]) -> list[Size]:
        """The size of each. Threads read the images, as that mostly waits for files."""
        if not any(map(references, rows)):
            return [self._size(row, []) for row in rows]
        with ThreadPoolExecutor(_READING_THREADS) as threads:
            images = list(threads.map(self._read_images, rows))
        return list(map(self._size, rows, images))

    def most_tokens_of_an_image(self) -> int:
        """No image adds more to a prompt."""
        processor = self._tokenizer.image_processor
        assert processor is not None
        texts = [processor.expand(processor.marker, [Image("", *size)]) for size in _HUGE_SIZES]
        tokens = max(len(self._tokenizer.encode_rendered(text)) for text in texts)
        return tokens + tokens // 4  # Rounding to whole patches favours some shapes.

    def _read_images(self, row: Row) -> list[Image] | ImageError:
        """The row's images without their files, which tokenising does not need."""
        try:
            return each_image(row, lambda data: read_image(data).changed(data=b""))
        except ImageError as error:
            return error.with_traceback(None)  # Its frames hold the file.
        finally:
            activity.advance()  # One download may take minutes.

    def _size(self, row: Row, images: list[Image] | ImageError) -> Size:
        if isinstance(images, ImageError):
            return Size(fault=str(images), bad_image=True)

        largest_image = (0, 0, 0)
        for number, image in enumerate(images, start=1):
            assert self._tokenizer.image_processor is not None
            try:
                tokens = self._tokenizer.image_processor.measured(image).tokens
            except InputError as error:
                return Size(fault=f"image {number} cannot be used: {error}", bad_image=True)
            largest_image = max(largest_image, (tokens, image.width, image.height))

        try:
            self._check_typed_placeholders(row, bool(images))
            if self._encoder is None:
                size = self._size_of_prompt(row, images)
            else:
                size = self._size_with_completions(row, images, self._encoder)
        except Exception as error:  # A chat template may raise anything.
            what = "the prompt" if self._encoder is None else "the row"
            return Size(fault=f"cannot tokenise {what}: {error!s:.500}")

        size.largest_image = largest_image
        return size

    def _size_of_prompt(self, row: Row, images: list[Image]) -> Size:
        if images:
            prompt_ids, _ = self._tokenizer.encode_with_images(row["prompt"], images)
        else:
            prompt_ids = self._tokenizer.encode(row["prompt"])
        if isinstance(row["prompt"], list):
            self._tokenizer.template.check_calls(row["prompt"], {})
        self._check_in_vocab(prompt_ids)
        return Size(len(prompt_ids))

    def _size_with_completions(self, row: Row, images: list[Image], encoder: TargetEncoder) -> Size:
        prompt_ids, cut = encoder.check(row, images)
        ids = list(prompt_ids)
        if self._has_ids_beyond_vocab:  # Only then is it worth tokenising every turn.
            for completion in encoder.encode(row, images):
                for turn in completion.turns:
                    ids += turn.ids
        self._check_in_vocab(ids)
        return Size(len(prompt_ids), cut)

    def _check_typed_placeholders(self, row: Row, has_images: bool) -> None:
        """A placeholder in the row's own text would have no features. Only a text prompt marks its images itself."""
        processor = self._tokenizer.image_processor
        if processor is None or not self.expects_images:
            return

        prompt = row["prompt"]
        if has_images and isinstance(prompt, str):
            prompt = prompt.replace(processor.marker, "")
        text = repr([prompt] if self._encoder is None else row | {"prompt": prompt, "images": None})
        for token in self._placeholders:
            if token in text:
                raise InputError(
                    f"its text has {token}, which is the model's placeholder for an image or a video, with none "
                    "behind it"
                )

    def _check_in_vocab(self, ids: list[int]) -> None:
        if max(ids) >= self._vocab:
            raise InputError(f"the tokenizer gives the id {max(ids)}, outside the model's vocabulary of {self._vocab}")

    @functools.cached_property
    def _has_ids_beyond_vocab(self) -> bool:
        return max(self._tokenizer.tokens()) >= self._vocab

    @functools.cached_property
    def _placeholders(self) -> list[str]:
        """Their texts."""
        processor = self._tokenizer.image_processor
        assert processor is not None
        tokens = self._tokenizer.tokens()
        return [tokens[token_id] for token_id in processor.vision.suppressed_ids if token_id in tokens]
