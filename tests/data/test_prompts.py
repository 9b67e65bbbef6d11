"""The model reads the tokens that transformers gives for what the user wrote."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers

from megatron_grpo import InputError
from megatron_grpo.config.data import DatasetConfig
from megatron_grpo.data.tokenizer import load_tokenizer
from tests.data.helpers import load, rows_of, user
from tests.data.test_targets import PAIR, encoded
from tests.support import published
from tests.support.runs import read_lines, write_lines

QUESTION = 'What is "2 + 2"?\nIt\'s é.'
CHAT = [{"role": "system", "content": "Be brief."}, *user("Hi"), {"role": "assistant", "content": "Yes?"}]
CHAT += user(QUESTION)
SPELLINGS = [
    [{"role": each["role"].title(), "content": each["content"]} for each in CHAT],
    [
        {"from": who, "value": each["content"]}
        for who, each in zip(("system", "human", "gpt", "human"), CHAT, strict=True)
    ],
    [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT],
    [each | {"tool_calls": None, "name": None} for each in CHAT],
]


@pytest.fixture(scope="module", params=published.FAMILIES)
def pair(request, tmp_path_factory):
    """Our tokenizer and transformers', with a published template."""
    folder = tmp_path_factory.mktemp(request.param)
    theirs = published.save_tokenizer(folder, request.param)
    return load_tokenizer(folder, {}), theirs


def template_ids(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **options or {"add_generation_prompt": True})["input_ids"]


def files_with(folder, prompt):
    """The prompt in each format. In Parquet, a second row gives every message a further key."""
    yield write_lines(folder / "p.jsonl", [{"prompt": prompt}])
    wider = [each | {"tool_calls": [{"id": "x", "function": {"name": "f"}}]} for each in prompt]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [prompt, wider]}), folder / "p.parquet")
    yield folder / "p.parquet"
    for write in (json.dumps, repr):  # The second is what pandas does.
        with (folder / "p.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["prompt"], [write(prompt)]])
        yield folder / "p.csv"


def test_every_spelling_and_format_gives_the_same_tokens(pair, tmp_path):
    ours, theirs = pair
    for prompt in (CHAT, *SPELLINGS):
        for file in files_with(tmp_path, prompt):
            assert ours.encode(rows_of(file)[0]["prompt"]) == template_ids(theirs, CHAT), (prompt, file)


def test_a_last_message_of_the_assistants_is_continued(pair):
    ours, theirs = pair
    prompt = [*user(QUESTION), {"role": "assistant", "content": "Working it out:"}]
    assert (ids := ours.encode(prompt)) == template_ids(theirs, prompt, continue_final_message=True)
    assert theirs.decode(ids).endswith(ours.opening(prompt)) and ours.opening(prompt) == "Working it out:"
    rest = [{"role": "assistant", "content": " 4"}]
    completions = encoded({"prompt": prompt, "chosen": rest, "rejected": " 5"}, ours, PAIR)
    ((shared, chosen),) = completions[0].turns
    ending = {"<|call|>": "<|return|>"}.get(theirs.eos_token, theirs.eos_token)  # gpt-oss
    assert shared == ids and theirs.decode(chosen).startswith(f" 4{ending}")


def test_a_prompt_that_was_rendered_beforehand_gets_no_second_start_token(pair):
    ours, theirs = pair
    assert ours.encode(theirs.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)) == template_ids(
        theirs, CHAT
    )
    assert ours.encode(QUESTION) == theirs(QUESTION)["input_ids"]


@pytest.mark.parametrize(
    ("family", "variables", "opening"),
    [
        ("qwen2_5", {}, ""),
        ("qwen3", {}, ""),
        ("qwen3", {"enable_thinking": False}, "<think>\n\n</think>\n\n"),
        ("qwen3_thinking_2507", {}, "<think>\n"),
        ("deepseek_r1_distill", {}, "<think>\n"),
        ("llama3_1", {}, ""),
        ("mistral_medium_3_5", {}, ""),
    ],
)
def test_what_a_template_opens_for_the_assistant_is_found_and_tags_are_decoded(family, variables, opening, tmp_path):
    theirs = published.save_tokenizer(tmp_path, family)
    ours = load_tokenizer(tmp_path, variables)
    assert ours.opening(user("q")) == opening
    assert ours.decode(theirs(f"<think>a</think> b{theirs.eos_token}")["input_ids"]) == "<think>a</think> b"


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "narrator", "content": "a"}], "line 2: message 1 has the role 'narrator'"),
        (user([{"type": "video", "video": "a.mp4"}]), "line 2: .* part of type 'video'"),
        (user([{"type": "text", "text": "a"}, {"type": "audio"}]), "line 2: .* part of type 'audio'"),
        ('[{"role": "user", "content": "cut off', "line 2: this begins as a list of messages"),
    ],
)
def test_what_cannot_be_shown_to_the_model_is_refused_by_row(prompt, message, tmp_path):
    with pytest.raises(InputError, match=message):
        rows_of(write_lines(tmp_path / "p.jsonl", [{"prompt": "a"}, {"prompt": prompt}]))


def test_a_message_that_the_template_drops_is_refused_by_row(tmp_path):
    published.save_tokenizer(tmp_path, "qwen2_5")
    path = write_lines(tmp_path / "p.jsonl", [{"prompt": [*user("a"), {"role": "ipython", "content": "lost"}]}])
    with pytest.raises(InputError, match=r"row 1: .*leaves out message 2, of the role ipython"):
        load(tmp_path, tmp_path, [DatasetConfig(path=str(path))], 500, [])


def test_reported_prompts(shared, tmp_path):
    inputs, folder = shared / "inputs", published.copy_model(shared, tmp_path / "model")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    for template in ((inputs / "content-as-list-of-parts" / "template.jinja").read_text(), theirs.chat_template):
        (row,) = rows_of(inputs / "content-as-list-of-parts" / "prompts.jsonl")
        ids = load_tokenizer(folder, {"chat_template": template}).encode(row["prompt"])
        assert theirs.decode(ids) == "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"
    (row,) = rows_of(inputs / "assistant-prefill" / "prompts.jsonl")
    assert theirs.decode(load_tokenizer(folder, {}).encode(row["prompt"])).endswith("assistant\nWorking it out:")


@pytest.mark.parametrize("label", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_a_byte_level_tokenizer_with_a_wrong_label_gives_its_files_ids(label, shared, tmp_path):
    folder = published.copy_model(shared, tmp_path / "model", tokenizer_config={"tokenizer_class": label})
    (row,) = read_lines(shared / "inputs" / "byte-level-tokenizer-loses-spaces" / "prompts.jsonl")
    text = "<|im_start|>user\nWhat is 2 + 2?<|im_end|>\n<|im_start|>assistant\n"
    ours = load_tokenizer(folder, {})
    assert ours.encode(row["prompt"]) == tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert ours.decode(ours.encode_rendered("a b\nc")) == "a b\nc"


def test_a_tokenizer_that_loses_text_is_refused(tmp_path):
    theirs = published.save_tokenizer(tmp_path, "smollm2")
    theirs.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    theirs.save_pretrained(tmp_path)
    path = write_lines(tmp_path / "p.jsonl", [{"prompt": "What is 2 + 2?"}])
    with pytest.raises(InputError, match=r"row 1: 'What is 2 \+ 2\?' comes back as 'Whatis2\+2\?'"):
        load(tmp_path, tmp_path, [DatasetConfig(path=str(path))], 500, [])
