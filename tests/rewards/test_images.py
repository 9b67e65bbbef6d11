"""What rewards get of the images in a row and in a conversation."""

import asyncio
import base64
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import cloudpickle
import PIL.Image
import pytest

from megatron_grpo.config.data import CompletionColumns, DataConfig, DatasetConfig
from megatron_grpo.data.checking import Sight, checked_rows
from megatron_grpo.data.downloads import Downloads
from megatron_grpo.data.row_store import RowStore, write_rows
from megatron_grpo.images.decoding import read_image
from megatron_grpo.rewards import exact_match, judge, judge_reward
from megatron_grpo.rewards.calling import RewardFunction, ScoringRequest
from megatron_grpo.rewards.classifier import RewardTokenizer
from megatron_grpo.rewards.programs.starters import prompt_text
from tests.data.helpers import user
from tests.data.test_image_forms import A, B, comparable, shown, text
from tests.support.vlms import png


def conversation(image):
    looked = [{"role": "assistant", "content": "20"}, {"role": "tool", "content": [shown(image), text("21")]}]
    return [*looked, {"role": "assistant", "content": "22"}]


@pytest.fixture
def scored(tmp_path):
    """A request for one conversation, whose prompt shows A from a file, and whose tool has returned B."""
    A.save(tmp_path / "a.png")
    dataset = DatasetConfig.from_python("rows", [{"question": "30", "image": tmp_path / "a.png", "answer": "22"}])
    rows = checked_rows(dataset, DataConfig(), "train", CompletionColumns(), Sight.IMAGES)
    store = RowStore(tmp_path / "rows", write_rows(tmp_path / "rows", rows, Downloads(tmp_path)))
    return ScoringRequest(store.row(0), ["22"], [[1]], 0, 1, [conversation(read_image(png(B)))], [None])


def call(function, request, **kwargs):
    with asyncio.Runner() as runner:
        (score,) = RewardFunction("r", cloudpickle.dumps(function), kwargs)(request, runner)
    return score.value


def test_a_function_gets_pil_images_where_trl_has_them(scored):
    expected = {"prompts": [user([shown(A), text("30")])], "completions": [conversation(B)], "image": [A]}
    expected = comparable(expected | {"images": [[A]]})
    assert call(lambda **given: [comparable({name: given[name] for name in expected}) == expected], scored) == 1
    assert call(lambda image: [image[0].width], scored) == A.width
    assert call(lambda solution_str, images: images[0].height, scored) == A.height


def test_images_are_not_read_for_a_function_that_cannot_reach_them(scored, tmp_path):
    (tmp_path / "a.png").unlink()
    assert call(exact_match, scored) == 1
    assert call(lambda completions: [len(completions[0])], scored) == 3
    assert call(lambda solution_str, **_: len(solution_str), scored) == 2


def test_a_reward_model_and_the_code_reward_read_the_text_beside_an_image(scored, tiny):
    assert prompt_text(scored.row["prompt"]) == "30"
    (ids,) = RewardTokenizer(tiny, False, {}).encode(scored)
    assert ids == [1, 3, 30, 2, 1, 4, 20, 2, 1, 0, 21, 2, 1, 4, 22, 2]


class Judge(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][1]["content"]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": '{"score": 5}'}}]}).encode())


def test_the_judge_sees_the_images_unless_it_is_told_not_to(scored):
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        kwargs = {"base_url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m", "rubric": "Be fair."}
        try:
            assert call(judge_reward, scored, **kwargs) == 0.5
            data, *parts = server.asked
            assert call(judge_reward, scored, **kwargs, show_images=False) == 0.5
        finally:
            server.shutdown()
            judge._judge.cache_clear()

    files = [base64.b64decode(part["image_url"]["url"].removeprefix("data:image/png;base64,")) for part in parts]
    assert [comparable(PIL.Image.open(io.BytesIO(file))) for file in files] == comparable([A, B])
    expected = {"prompt": user([shown(1), text("30")]), "response": conversation(2), "reference": "22"}
    assert json.loads(data["text"]) == json.loads(server.asked) == expected
