"""A reward model: a sequence classifier that scores each conversation in its own template and tokenizer."""

import threading
from pathlib import Path

import torch
import transformers

from megatron_grpo.rewards.calling import Request, Score, trl_completions

_BATCH_TOKENS = 16384


class RewardModel:
    """It runs through transformers, in the rank of an engine replica that scores, and stays on that device."""

    def __init__(self, folder: Path, device: torch.device, dtype: str, trusted: bool) -> None:
        transformers.logging.disable_progress_bar()
        self._tokenizer = tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)
        classifier = transformers.AutoModelForSequenceClassification
        self._model = classifier.from_pretrained(folder, dtype=getattr(torch, dtype), trust_remote_code=False).to(
            device
        )
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
        self._model.config.get_text_config().pad_token_id = tokenizer.pad_token_id  # It reads the last other token.
        self._lock = threading.Lock()

    def __call__(self, request: Request) -> list[Score]:
        """As in TRL, the score is the one logit, and the text gets no special token beyond its template's."""
        prompt, tokenizer, scores = request.row["prompt"], self._tokenizer, list[float]()
        wholes = [prompt + completion for completion in trl_completions(request)]
        with self._lock, torch.no_grad():
            texts = wholes if isinstance(prompt, str) else tokenizer.apply_chat_template(wholes, tokenize=False)
            rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
            size = max(1, _BATCH_TOKENS // max(map(len, rows)))
            for start in range(0, len(rows), size):
                inputs = tokenizer.pad({"input_ids": rows[start : start + size]}, return_tensors="pt")
                scores += self._model(**inputs.to(self._model.device)).logits[:, 0].float().tolist()
        if not torch.tensor(scores).isfinite().all():
            raise ValueError(f"its scores are {scores}")
        return [(score, {}) for score in scores]
