"""A reward model: a sequence classifier that scores each conversation in its own template and tokenizer."""

import contextlib
import threading
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from megatron_grpo.compat.transformers import torch_kernels_only
from megatron_grpo.data.messages import Message, image_parts, text_of
from megatron_grpo.rewards.calling import Score, ScoringRequest, trl_completions

_BATCH_TOKENS = 16384


class RewardTokenizer:
    """Turns completions into a reward model's input. Its vocabulary and template may differ from the policy's."""

    def __init__(self, folder: Path, trusted: bool, template_variables: dict[str, Any]) -> None:
        self._template_variables = template_variables
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        self.pad_id: int | None = self._tokenizer.pad_token_id
        if self.pad_id is None:
            self.pad_id = self._tokenizer.eos_token_id

    def encode(self, request: ScoringRequest) -> list[list[int]]:
        """The ids of the prompt with each completion. As in TRL, they get no special token beyond the template's."""
        prompt = request.row["prompt"]
        conversations = [prompt + completion for completion in trl_completions(request)]
        if isinstance(prompt, str):
            texts = conversations
        else:
            conversations = [list(map(_without_images, messages)) for messages in conversations]
            texts = self._tokenizer.apply_chat_template(conversations, tokenize=False, **self._template_variables)

        sequences: list[list[int]] = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        if not all(sequences):
            raise ValueError("its tokenizer gives no tokens for the text")
        return sequences

    def without_padding(self, ids: list[int]) -> list[int]:
        """The ids up to the token whose logit is the score: as in transformers, the last that is not the pad token."""
        end = len(ids)
        while end > 1 and ids[end - 1] == self.pad_id:
            end -= 1
        return ids[:end]


def _without_images(message: Message) -> Message:
    """A reward model reads only text. Its template might print an image's part, or write a placeholder for it."""
    return message | {"content": text_of(message)} if image_parts([message]) else message


class RewardModel:
    """A reward model that is not sharded, and so may have any architecture that transformers has.

    It runs in the rank of an engine replica that scores, and stays on that device.
    """

    def __init__(
        self, folder: Path, device: torch.device, dtype: str, trusted: bool, template_variables: dict[str, Any]
    ) -> None:
        transformers.logging.disable_progress_bar()
        self._tokenizer = RewardTokenizer(folder, trusted, template_variables)
        self._lock = threading.Lock()  # Each of the reward pool's threads may call.

        kernels = torch_kernels_only() if device.type == "cpu" else contextlib.nullcontext()
        with kernels:
            model, loading_info = transformers.AutoModelForSequenceClassification.from_pretrained(
                folder, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
            )
        if loading_info["missing_keys"]:  # transformers fills them with random numbers.
            raise ValueError(f"its weights lack {min(loading_info['missing_keys'])}")

        model.config.get_text_config().pad_token_id = self._tokenizer.pad_id
        self._model = model.to(device)

    def __call__(self, request: ScoringRequest) -> list[Score]:
        scores: list[float] = []
        with self._lock, torch.no_grad():
            sequences = [torch.tensor(ids, device=self._model.device) for ids in self._tokenizer.encode(request)]
            batch_size = self._batch_size(sequences)
            for start in range(0, len(sequences), batch_size):
                scores += self._score_batch(sequences[start : start + batch_size])

        if not torch.tensor(scores).isfinite().all():
            raise ValueError(f"its scores are {scores}")
        return [Score(score) for score in scores]

    def _batch_size(self, sequences: list[torch.Tensor]) -> int:
        if self._tokenizer.pad_id is None:  # transformers then cannot tell where each sequence of a batch ends.
            return 1
        longest = max(len(ids) for ids in sequences)
        return max(1, _BATCH_TOKENS // longest)

    def _score_batch(self, sequences: list[torch.Tensor]) -> list[float]:
        input_ids = pad_sequence(sequences, batch_first=True, padding_value=self._tokenizer.pad_id or 0)
        attention_mask = pad_sequence([torch.ones_like(ids) for ids in sequences], batch_first=True)
        logits = self._model(input_ids=input_ids, attention_mask=attention_mask).logits  # [sequences, 1]
        return logits[:, 0].float().tolist()
