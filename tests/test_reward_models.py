"""Sequence classifiers as rewards, against transformers on one conversation at a time."""

import pytest
import torch
import transformers
from support import VOCAB, live_settings, read_lines, train_on_stack

from megatron_grpo import InputError
from megatron_grpo.config import load_config
from megatron_grpo.launch.job import prepare_job

TEMPLATE = "{% for m in messages %}{{ m.content }} {{ m.role }} {% endfor %}<s>"


def classifier(folder, tiny, family, labels=1):
    torch.manual_seed(1)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB, num_labels=labels, initializer_range=0.3, **shape
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny, chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


def test_scores_are_those_of_transformers_and_steer_dynamic_sampling(tmp_path, tiny):
    folders = {family: classifier(tmp_path / family, tiny, family) for family in ("llama", "bert")}
    sections = {"rewards": [{"model": each} for each in folders.values()], "sampling": {"dynamic": True}}
    run = train_on_stack(live_settings(tmp_path, tiny, max_steps=2, parallel={"data": 2}, **sections))
    groups, tokenizer = read_lines(run / "rollouts.jsonl"), transformers.AutoTokenizer.from_pretrained(tiny)
    assert len(groups) == 8
    for name, folder in folders.items():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        for group, completion in ((one, each) for one in groups for each in one["completions"]):
            # A prompt is "<s> user ... </s> <s> assistant". A text has no start, end or unknown token.
            ids = [
                *group["prompt_ids"][2:-3],
                3,
                *(i for i in completion["token_ids"] if i > 2),
                4,
                tokenizer.bos_token_id,
            ]
            assert completion["rewards"][name] == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-4)


def test_a_model_that_is_no_reward_model_is_refused(tmp_path, tiny):
    for path, message in (
        (str(tiny), "is a LlamaForCausalLM"),
        (classifier(tmp_path / "two", tiny, "bert", 2), "2 labels"),
    ):
        with pytest.raises(InputError, match=message):
            prepare_job(load_config(live_settings(tmp_path, tiny, rewards=[{"model": path}])))
