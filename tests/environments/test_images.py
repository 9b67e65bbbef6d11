"""Conversations with images, from rows, tools, environments, MCP servers and agents."""

import base64
import contextlib
import functools
import http.server
import json
import os
import random
import shutil
import signal
import threading
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from megatron_grpo.config.rollout import EnvironmentConfig
from megatron_grpo.data.tokenizer import load_tokenizer
from megatron_grpo.data.tool_calls import ToolCall
from megatron_grpo.environments.agents.protocol import Refusal, read_request
from megatron_grpo.environments.given_images import ContentError, ImageReader, ImageSupport, text_messages
from megatron_grpo.environments.placeholders import Placeholders
from megatron_grpo.environments.pool import StartAgainError
from megatron_grpo.environments.tools.service import EnvironmentService
from megatron_grpo.environments.turns import forked
from megatron_grpo.families import read_architecture
from megatron_grpo.images.decoding import read_image, to_pil
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Group
from megatron_grpo.serialization import decode_json, decode_msgpack, encode_state
from tests.environments import playing
from tests.environments.playing import open_pool, user
from tests.environments.test_mcp import served
from tests.integrations.test_verifiers import write_game
from tests.metrics.test_completions import read
from tests.support import vlms
from tests.support.runs import ROOT, USER_CODE, live_settings, merged, run_command, training_steps, write_lines

OWN = USER_CODE / "user_pictures.py"
LOOK = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
TOOL_NAMES = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
A, B, C = vlms.picture(1), vlms.picture(2), vlms.picture(3, 20, 41)
GO = user("Go.")


def text(words):
    return {"type": "text", "text": words}


def image(source):
    return {"type": "image", "image": source}


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(vlms.png(picture)).decode()}"


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(words):
    return [{"role": "assistant", "content": words}]


def pixels(images):
    return [(each if isinstance(each, PIL.Image.Image) else to_pil(each)).tobytes() for each in images]


def row_with(picture, folder, **columns):
    """A row as the data's reader makes it."""
    file = folder / "row.png"
    picture.save(file, compress_level=9)
    reference = {"image_file": str(file), "name": file.name, "place": ""}
    return {"prompt": user([{"type": "image"}, text("Go.")]), "images": [reference], **columns}


@pytest.fixture(scope="module")
def pool():
    with open_pool({"factory": f"{OWN}:Scripted"}, images=ImageSupport()) as pool:
        yield pool


@pytest.fixture(scope="module")
def model(vision_models):
    @functools.cache
    def model(name="qwen3_vl", template=None):
        folder = vision_models(name)
        theirs = transformers.AutoProcessor.from_pretrained(folder)
        template = template or TOOL_NAMES + theirs.chat_template
        vision = read_architecture(folder).vision

        def play(pool, row, texts, options=None, **limits):
            tools = {"tools": pool.schemas} if pool.schemas else {}
            ours = load_tokenizer(folder, {"chat_template": template, **tools})
            ours.image_processor = ImageProcessor(folder, vision, options or {})
            return playing.play(pool, ours, row, texts, placeholders=Placeholders(ours), **limits)

        def ids(messages, pictures, tools=None):
            options = {"chat_template": template, "tools": tools, "add_generation_prompt": True, "tokenize": False}
            rendered = theirs.apply_chat_template(messages, **options)
            return list(theirs(text=[rendered], images=[pictures], add_special_tokens=False)["input_ids"][0])

        return SimpleNamespace(play=play, ids=ids, decode=theirs.tokenizer.decode, vision=vision)

    return model


def assert_aligned(played, vision):
    for context, images in zip(played.contexts, played.images, strict=True):
        assert context.count(vision.placeholder_id) == sum(each.tokens for each in images)
        assert vlms.ID["<|video_pad|>"] not in context or vlms.ID["<|video_pad|>"] not in vision.suppressed_ids


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3", "smolvlm"])
def test_images_from_the_row_reset_a_tool_and_step_get_the_processors_ids(name, model, pool, tmp_path):
    model = model(name)
    row = row_with(A, tmp_path, returns=[B, [text("Here:\n"), image(C), text("\nOK")], A])
    played = model.play(pool, row, [LOOK, "Hm.", "Done."])

    first = user([image(A), text("Go."), image(B)])
    second = [*first, *said(LOOK), {"role": "tool", "content": [text("Here:\n"), image(C), text("\nOK")]}]
    third = [*second, *said("Hm."), *user([image(A)])]
    shown = [[A, B], [A, B, C], [A, B, C, A]]
    chats = zip((first, second, third), shown, strict=True)
    assert played.contexts == [model.ids(chat, pictures, pool.schemas) for chat, pictures in chats]
    assert list(map(pixels, played.images)) == list(map(pixels, shown))
    assert [turn.follows for turn in played.completion.turns] == ["nothing", "history", "history"]

    # A finished conversation comes back from a checkpoint with the images that its messages name.
    group = decode_msgpack(encode_state(played.group), type=Group)
    result = group.messages_of(group.completions[0])[1]["content"]
    assert result[0] == text("Here:\n") and pixels([result[1]["image"]]) == pixels([C])


def test_a_published_template_that_lays_out_calls_itself_goes_on_from_the_models_tokens(model, pool):
    file = ROOT / "build" / "sources" / "trl" / "trl" / "chat_templates" / "qwen3_vl.jinja"
    if not file.exists():
        pytest.skip("run tools/fetch_sources.sh")
    model = model(template=file.read_text().replace("<|im_end|>", "</s>"))
    played = model.play(pool, {"prompt": GO, "returns": [None, C]}, [LOOK, "Done."])

    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    chat = [*GO, said("")[0] | {"tool_calls": [call]}, {"role": "tool", "content": [image(C)]}]
    assert played.contexts[1] == model.ids(chat, [C], pool.schemas)
    assert played.completion.turns[1].follows == "history" and pixels(played.images[1]) == pixels([C])


def test_every_librarys_form_of_an_image_is_read():
    from mcp.types import ImageContent

    bare = data_url(A).partition(",")[2]
    forms = [
        A,
        image(A),
        ["A caption", A],
        {"image": [A], "text": None},
        [image(vlms.png(A))],
        [image(A.convert("RGBA")) | {"title": "any other key"}],
        [url_part(data_url(A))],
        [{"type": "input_image", "image_url": data_url(A), "detail": "auto"}],
        [{"type": "image", "url": data_url(A)}],
        [{"type": "image", "data": bare, "mimeType": "image/png"}],
        (ImageContent(type="image", data=bare, mime_type="image/png"),),
    ]
    for form in forms:
        assert pixels([ImageReader(ImageSupport()).content(form)[-1]["image"]]) == pixels([A]), form

    values = [[], ["a"], 7, {"type": "video", "title": "A hit", "url": "u"}, [{"type": ["a"]}], [{"type": "text"}]]
    assert [ImageReader(ImageSupport()).content(value) for value in values] == [None] * len(values)


def test_no_file_is_opened_whatever_a_part_names(tmp_path):
    file = tmp_path / "secret.png"
    A.save(file)
    parts = [image(str(file)), image(file), url_part(file.as_uri()), {"type": "image", "path": str(file)}]
    for part in parts:
        with pytest.raises(ContentError, match="no file is opened"):
            ImageReader(ImageSupport(["*"])).content([part])
    for part in [*parts, {"image": str(file)}]:
        with pytest.raises(ContentError, match="no file is opened"):
            ImageReader(ImageSupport(["*"])).messages(user([part]))


def test_a_picture_inside_another_value_is_read_in_verls_form_and_else_refused():
    reader = ImageReader(ImageSupport())
    first, second = reader.tool_result({"image": [A], "text": "crop"})
    assert pixels([first["image"]]) == pixels([A]) and second == text("crop")
    for value in ({"result": {"image": A}}, [[A, A], "x"], SimpleNamespace(crop=A), user([image(A)])):
        with pytest.raises(ContentError, match="must be returned alone"):
            reader.tool_result(value)
    for message in ({"role": "tool", "content": {"crop": A}}, {"role": "user", "content": "Q", "crop": A}):
        with pytest.raises(ContentError, match="an image"):
            reader.messages([message])
    assert repr(A) in reader.tool_result(SimpleNamespace(stdout=repr(A)))


def test_a_tools_result_that_only_names_media_is_text():
    hit = url_part("http://127.0.0.1:1/a.png")
    for value in ([{"type": "video", "url": "http://127.0.0.1:1/v"}], {"type": "image", "path": "a.png"}, ["a", hit]):
        assert ImageReader(ImageSupport()).tool_result(value) == str(value)
    assert ImageReader(ImageSupport()).tool_result([A, hit])[1] == text(str(hit))
    with pytest.raises(ContentError, match=r"unless data\.image_hosts lists it"):
        ImageReader(ImageSupport()).content([hit])
    with serving_file(vlms.png(A)) as (port, _):
        (part,) = ImageReader(ImageSupport(["127.0.0.1"])).tool_result([url_part(f"http://127.0.0.1:{port}/a.png")])
    assert pixels([part["image"]]) == pixels([A])


def test_ollamas_images_beside_a_messages_text_are_read_or_refused():
    messages = [{"role": "user", "content": "Q", "images": [data_url(A).partition(",")[2]]}]
    body = json.dumps({"model": "m", "messages": messages}).encode()
    reader = ImageReader(ImageSupport())
    for (message,) in (reader.messages(messages), read_request(body, reader).messages):
        assert pixels([message["content"][0]["image"]]) == pixels([A]) and "images" not in message
    with pytest.raises(ValueError, match="language_model_only"):
        text_messages(messages)
    with pytest.raises(Refusal, match="language_model_only"):
        read_request(body)


FAULTS = {
    "the image is broken": [image(vlms.png(A)[:200])],
    "the limit is 80,000,000": PIL.Image.new("1", (9000, 9000)),
    "the model's processor refuses the image": PIL.Image.new("RGB", (900, 2)),
    "must be returned alone": {"screenshot": A},
    "video is not supported": [{"type": "video", "video": "data:video/mp4;base64,AAAA"}],
    "audio is not supported": [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}],
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_image_is_a_tools_error_and_an_environments_failure(cause, model, pool, tmp_path):
    played = model().play(pool, {"prompt": GO, "returns": [None, FAULTS[cause]]}, [LOOK, "Done."])
    assert cause in played.completion.messages[1]["content"] and played.images == [[], []]
    assert played.completion.extras["tools/failures"] == 1 and not played.completion.failed

    for returns in ([FAULTS[cause]], [None, FAULTS[cause]]):
        played = model().play(pool, row_with(A, tmp_path, returns=returns), ["Hm."])
        assert played.completion.failed and cause in played.failure
        assert [pixels(images) for images in played.images] == [pixels([A])]
        assert_aligned(played, model().vision)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm"])
def test_text_that_spells_a_placeholder_stays_text(name, model, pool):
    model = model(name)
    own = {"qwen3_vl": "<|image_pad|><|video_pad|>", "gemma3": "<start_of_image><image_soft_token>"}
    words = f"a {own.get(name, '<image>')} b"
    # The model cannot sample those tokens, but can write the same characters one by one.
    rewritten = [*user([image(B), text(words)]), *said(words), *GO]
    returns = [words, [text(words), image(A)], rewritten]
    played = model.play(pool, {"prompt": GO, "returns": returns}, [LOOK, list(words), "Done."])

    assert played.failure is None and [len(images) for images in played.images] == [0, 1, 1]
    assert [model.decode(context).count(words) for context in played.contexts] == [1, 2, 2]
    assert played.completion.messages[1]["content"][0] == text(words)
    assert_aligned(played, model.vision)

    played = model.play(pool, {"prompt": GO, "returns": [None, A]}, [list(words), "Done."])
    assert played.completion.turns[1].follows == "history"
    assert_aligned(played, model.vision)


@pytest.mark.parametrize("token", ["<|image_pad|>", "<|video_pad|>"])
def test_a_placeholder_that_the_template_joins_from_two_texts_fails_that_rollout(token, model, pool):
    returns = [None, [text(token[:4]), text(token[4:]), image(A)]]
    played = model().play(pool, {"prompt": GO, "returns": returns}, ["Hm."])
    assert "the chat template writes" in played.failure and len(played.contexts) == 1


def test_a_template_that_drops_earlier_images_forks_with_those_that_it_keeps(model, pool, tmp_path):
    template = TOOL_NAMES + vlms._TEMPLATE.replace(
        "{% if m.content", "{% set kept = loop.first or loop.last %}{% if m.content"
    )
    template = template.replace("MARKER", "{% if kept %}" + vlms.MARKERS["qwen3_vl"] + "{% endif %}")
    model = model(template=template)
    played = model.play(pool, row_with(A, tmp_path, returns=[None, B, C]), ["1", "2", "3"])

    chat = [*user([image(A), text("Go.")]), *said("1"), *user([image(B)]), *said("2"), *user([image(C)])]
    assert played.contexts[2] == model.ids(chat, [A, C], pool.schemas)
    assert list(map(pixels, played.images)) == [pixels([A]), pixels([A, B]), pixels([A, C])]


@pytest.mark.parametrize(("order", "goes_on"), [("repeat", True), ("draw", False)])
def test_a_new_history_goes_on_only_if_its_pixels_are_the_same(order, goes_on, model, pool, tmp_path):
    played = model().play(pool, row_with(A, tmp_path, returns=[None, order]), ["Hm.", "Done."])
    assert played.contexts[1][: len(played.contexts[0])] == played.contexts[0]
    assert (played.completion.turns[1].follows == "history") == goes_on
    assert (to_pil(played.images[1][0]).getpixel((0, 0)) == A.getpixel((0, 0))) == goes_on


def test_a_turn_shares_the_prompt_only_if_the_images_are_the_same():
    a, b = read_image(vlms.png(A)), read_image(vlms.png(B))
    group = Group(1, np.array([1, 9], np.int32), [], images=[a])
    ids = np.array([1, 9, 2, 9], np.int32)
    turns = [forked(0, ids, images, group) for images in ([a, b], [b, a])]
    found = [(turn.follows, turn.token_ids.tolist(), turn.images) for turn in turns]
    assert found == [("prompt", [2, 9], [b]), ("nothing", [1, 9, 2, 9], [b, a])]


def test_at_any_length_limit_an_image_is_whole_or_an_error_says_that_it_is_left_out(model, pool):
    model = model()
    options = {"size": {"shortest_edge": 64, "longest_edge": 2**16}}
    rng = random.Random(0)
    counts = set()
    for _ in range(16):
        pictures = [vlms.picture(rng.randrange(99), 128, 128) for _ in range(6)]
        returns = [None, [text("x" * rng.choice([1, 2000])), *pictures]]
        max_length = rng.randrange(400, 2400)
        played = model.play(pool, {"prompt": GO, "returns": returns}, [LOOK, "Done."], options, max_length=max_length)
        assert_aligned(played, model.vision)
        if len(played.contexts) == 1:
            assert played.finish_reason == "length"
            continue

        kept = len(played.images[1])
        counts.add(kept)
        assert len(played.contexts[1]) < max_length and pixels(played.images[1]) == pixels(pictures[:kept])
        assert ("no room is left" in model.decode(played.contexts[1])) == (kept < 6)
        assert played.completion.extras["tools/failures"] == (kept < 6)
    assert 6 in counts and len(counts) > 2


def test_a_limit_on_characters_and_the_hiding_of_keys_reach_every_text_of_a_result(monkeypatch):
    monkeypatch.setenv("SEARCH_KEY", "made-up-key-2718")
    with open_pool({"factory": f"{OWN}:Scripted", "max_observation_characters": 300}, images=ImageSupport()) as pool:
        pool.reset("a", {"prompt": GO, "returns": [None, ["x" * 984, A, "y" * 1984 + "made-up-key-2718"]]})
        (((first, picture, second), _),) = pool.use_tools("a", [ToolCall("look", {})]).result().results
    assert len(first["text"]) == 98 and second["text"].endswith("y<redacted>") and picture["image"].width == A.width


def test_a_model_that_reads_no_images_gets_text_as_before():
    service = EnvironmentService(EnvironmentConfig(factory=f"{OWN}:Scripted"))
    service.reset("a", {"prompt": GO, "returns": [None, [text("a")], A]})
    assert service.use_tool("a", "look", {}) == ("[{'type': 'text', 'text': 'a'}]", False)
    with pytest.raises(TypeError, match="should return text, messages or None"):
        service.step("a", "")
    with pytest.raises(Refusal, match="the model has no vision tower"):
        read_request(json.dumps({"messages": user([url_part(data_url(A))])}).encode())


@pytest.mark.slow
def test_after_a_lost_worker_a_conversation_goes_on_only_if_the_pixels_are_the_same():
    for factory, columns in (("Scripted", {"prompt": GO, "returns": [A, B]}), ("Noise", {"kind": "own", "dice": True})):
        with open_pool({"factory": f"{OWN}:{factory}"}, images=ImageSupport()) as pool:
            pool.reset("a", columns).result()
            os.kill(pool._lanes[0].worker._pid, signal.SIGKILL)
            answer = pool.step("a", "")
            if factory == "Noise":
                assert isinstance(answer.exception(), StartAgainError)
            else:
                assert pixels([answer.result().content[0]["image"]]) == pixels([B])


@pytest.mark.slow
def test_an_mcp_servers_image_reaches_a_model_that_reads_images(monkeypatch):
    monkeypatch.setenv("SESAME", "open-sesame")
    large = vlms.picture(4, 700, 700)  # Over 1 MiB
    call = ToolCall("show", {"png": data_url(large).partition(",")[2]})
    with served() as (server, _):
        with open_pool({"mcp_servers": [server]}, images=ImageSupport()) as pool:
            good, broken = pool.use_tools("a", [call, ToolCall("show", {"png": "AAAA"})]).result().results
        with open_pool({"mcp_servers": [server]}) as pool:
            as_text = pool.use_tools("a", [call]).result().results

    caption, picture, sound = good.content
    assert (caption, sound) == (text("One\nTwo"), text("[audio left out]"))
    assert pixels([picture["image"]]) == pixels([large])
    assert broken.failed and "it is no image" in broken.content
    assert as_text == [("One\nTwo\n[image left out]\n[audio left out]", False)]


@contextlib.contextmanager
def serving_file(data):
    """The port of a server that has this file at every path, and the paths that it is asked for."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(data)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_port, requests
        finally:
            server.shutdown()


@pytest.mark.slow
def test_an_agent_sends_the_rows_images_and_its_own(model, tmp_path):
    model = model()
    large = vlms.picture(4, 1600, 1600)  # Its request has over 8 MiB.
    with serving_file(vlms.png(C)) as (port, requests):
        contents = [
            [url_part(f"http://localhost:{port}/c.png?key=hidden")],
            [url_part((tmp_path / "row.png").as_uri())],
            [url_part("data:image/png;base64,AAAA")],
            [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}],
            [url_part(data_url(PIL.Image.new("RGB", (900, 2))))],
            [url_part(f"http://127.0.0.1:{port}/c.png")],
            [{"type": "input_image", "image_url": data_url(large)}, text("And?")],
        ]
        row = row_with(A, tmp_path, contents=contents, file=str(tmp_path / "seen.json"))
        with open_pool({"agent": f"{OWN}:shows"}, images=ImageSupport(["127.0.0.1"])) as pool:
            played = model.play(pool, row, ["1", "2", "3"])
    assert played.failure is None and requests == ["/c.png"]

    chat = [*user([image(A), text("Go.")]), *said("1"), *user([image(C)]), *said("2")]
    assert played.contexts[2] == model.ids([*chat, *user([image(large), text("And?")])], [A, C, large])
    assert [turn.follows for turn in played.completion.turns] == ["nothing", "history", "history"]
    assert played.images[2][0].data == (tmp_path / "row.png").read_bytes()

    seen = json.loads((tmp_path / "seen.json").read_text())
    causes = ["unless data.image_hosts", "no file is opened", "it is no image", "video", "processor refuses"]
    assert all(cause in refusal for cause, refusal in zip(causes, seen["refusals"], strict=True))
    assert seen["sizes"] == [list(A.size)] and "hidden" not in str(seen)


LOOKING = """
def look() -> list:
    "Looks."
    return [{"type": "image_url", "image_url": {"url": %r}}]

def load_looking():
    rubric = vf.Rubric(funcs=[lambda completion: float(len(completion))])
    return vf.ToolEnv(tools=[look], dataset=Dataset.from_list([{"question": "Go."}]), rubric=rubric)

agent = VerifiersEnvironment(load_looking).agent
"""


@pytest.mark.slow
def test_a_verifiers_environment_sends_the_rows_image_and_its_tools(model, tmp_path):
    file = write_game(tmp_path, LOOKING % data_url(C))
    with open_pool({"agent": f"{file}:agent", "timeout": 120}, images=ImageSupport(), rewards=["environment"]) as pool:
        played = model().play(pool, row_with(A, tmp_path), [LOOK, "Done."])
    assert played.failure is None and played.completion.environment_reward == 3
    assert pixels(played.images[1]) == pixels([A, C]) and played.completion.turns[1].follows == "history"


def calling_model(source, folder):
    """A copy in which a few tokens are whole calls, and many end a turn, so that random turns call the tool."""
    shutil.copytree(source, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    spare = vlms.VOCAB - len(tokenizer)
    tokenizer.add_tokens([LOOK + " " * number for number in range(spare)])
    tokenizer.chat_template = TOOL_NAMES + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(eos_token_id=[vlms.END, *range(200, 220)]).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_live_run_reads_its_tools_images_as_transformers_does_and_replays(vision_models, tmp_path):
    folder = calling_model(vision_models("qwen3_vl"), tmp_path / "model")
    A.save(tmp_path / "a.png")
    rows = [{"prompt": GO, "kind": "shared", "image": "a.png"}, {"prompt": GO, "kind": "own", "image": None}]
    settings = live_settings(
        tmp_path,
        folder,
        max_steps=1,
        data={"path": str(write_lines(tmp_path / "rows.jsonl", rows)), "shuffle": False},
        environment={"factory": f"{OWN}:Noise", "max_turns": 3, "max_length": 400, "workers": 1},
        rewards=[{"name": "r", "function": f"{OWN}:count_pixels"}],
        rollout={"prompts_per_step": 2, "num_generations": 6, "max_completion_length": 30, "temperature": 1.0},
    )
    result = run_command(settings)
    assert result.returncode == 0, result

    run = tmp_path / "run"
    shared, own = [decode_json(line, type=Group) for line in (run / "rollouts.jsonl").read_bytes().splitlines()]
    assert sum(each.turns[0].follows == "nothing" for each in own.completions if each.turns) == 5
    assert any(message["role"] == "tool" for each in shared.completions + own.completions for message in each.messages)

    theirs, processor = vlms.load(folder)
    for group in (shared, own):
        for completion in group.completions:
            (sequence,) = [each for each in completion.branches() if len(each.places)]
            ids = completion.context(group.prompt_ids).tolist()
            pictures = [PIL.Image.open(run / each.path) for each in completion.context_images(group.images)]
            with torch.no_grad():
                logits = vlms.logits(theirs, processor, ids, pictures)
            logits[:, group.suppressed_ids] = -torch.inf
            places = sequence.places + len(ids) - len(sequence.token_ids)
            expected = logits.log_softmax(-1)[places - 1, completion.token_ids]
            assert completion.logprobs == pytest.approx(expected.numpy(), abs=1e-4)
            assert completion.rewards == {"r": 17 * (len(pictures) - 1)}

    (live,) = training_steps(run)
    assert live["rollout/logprob_mismatch"] < 1e-4 and live["grad_norm"] > 0
    table = read(run)
    assert table.prompt.nunique() == 7 and all(len(images) for images in table.images)
    assert not table.prompt.str.contains("image_pad").any()

    replay = merged(settings, output_dir=str(tmp_path / "replay"), rollout={"replay": str(run / "rollouts.jsonl")})
    result = run_command(replay)
    assert result.returncode == 0, result
    (replayed,) = training_steps(tmp_path / "replay")
    assert (replayed["loss"], replayed["grad_norm"]) == pytest.approx((live["loss"], live["grad_norm"]), abs=1e-6)
    assert sorted(os.listdir(tmp_path / "replay" / "images")) == sorted(os.listdir(run / "images"))
