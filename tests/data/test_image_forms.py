"""Images in the forms in which data sets hold them, read without a model."""

import base64
import contextlib
import io
import json
import os
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest

from megatron_grpo import InputError
from megatron_grpo.cli import main
from megatron_grpo.config.data import CompletionColumns, DataConfig, DatasetConfig
from megatron_grpo.data import downloads, images
from megatron_grpo.data.checking import Sight
from megatron_grpo.data.row_store import read_rows
from megatron_grpo.images import decoding
from tests.data.helpers import user
from tests.support.runs import write_lines
from tests.support.vlms import picture, png

A, B = picture(0), picture(1, 9, 14)
BARE = {"type": "image"}
SFT = CompletionColumns(("completion",), conversations=True)
PAIR = CompletionColumns(("chosen", "rejected"))


def text(words):
    return {"type": "text", "text": words}


def shown(image):
    return {"type": "image", "image": image}


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def comparable(value):
    """PIL's own comparison also takes in the class and what a file says about itself."""
    if isinstance(value, PIL.Image.Image):
        return value.size, value.mode, value.tobytes()
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    return list(map(comparable, value)) if isinstance(value, list) else value


def read(source, columns=None, sight=Sight.IMAGES, reject=None, **settings):
    is_path = isinstance(source, os.PathLike)
    dataset = DatasetConfig(path=str(source)) if is_path else DatasetConfig.from_python("rows", source)
    return comparable(list(read_rows(dataset, DataConfig(**settings), "train", columns, sight, reject)))


@pytest.fixture
def folder(tmp_path):
    """Has the two pictures, and is not the working folder."""
    (tmp_path / "pictures").mkdir()
    A.save(tmp_path / "pictures" / "a.png")
    B.save(tmp_path / "pictures" / "b b.png")
    return tmp_path


def test_every_spelling_of_an_image_gives_the_same_row(folder):
    path = folder / "pictures" / "a.png"
    cells = ["pictures/a.png", " ./pictures/a.png ", str(path), path.as_uri(), data_url(A)]
    cells += [data_url(A).partition(",")[2], {"path": "pictures/a.png", "bytes": None}, {"image": str(path)}]
    rows = [{"prompt": user("Q"), name: [cell]} for cell in cells for name in ("images", "Images")]
    rows += [{"prompt": prompt, "images": cells[0]} for prompt in ("Q", "<image>Q", user([BARE, text("Q")]))]

    parts = [{"type": "image", key: cells[0]} for key in ("image", "url", "path")]
    parts += [{"type": "image_url", "image_url": {"url": cells[4], "detail": "low"}}, {"image": cells[0]}]
    parts += [{"type": "input_image", "image_url": cells[4]}]
    rows += [{"prompt": user([part, text("Q")])} for part in parts]
    rows += [{"prompt": user([parts[0], text("Q")]), "images": [cells[0]]}]
    rows += [{"prompt": [{"role": "user", "content": "Q", "images": [cells[0]]}]}]

    expected = comparable({"prompt": user([shown(A), text("Q")]), "images": [A]})
    assert read(write_lines(folder / "rows.jsonl", rows)) == [expected] * len(rows)
    held = [A, png(A), path, {"bytes": png(A), "path": "gone.png"}]
    assert read([{"question": "Q", "images": [cell]} for cell in held]) == [expected] * len(held)


def test_every_container_gives_several_images_or_none(folder, monkeypatch):
    names = [["pictures/a.png", "pictures/b b.png"], [], ["pictures/b b.png"]]
    questions = ["Q"] * 3
    stored = [[{"bytes": (folder / name).read_bytes(), "path": None} for name in row] for row in names]
    pd.DataFrame({"question": questions, "images": names}).to_csv(folder / "pandas.csv", index=False)
    as_json = [json.dumps(row) if row else "" for row in names]
    pd.DataFrame({"question": questions, "IMAGES": as_json}).to_csv(folder / "json.csv", index=False)
    pyarrow.parquet.write_table(pyarrow.table({"question": questions, "images": stored}), folder / "verl.parquet")
    features = datasets.Features(question=datasets.Value("string"), images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_dict({"question": questions, "images": stored}, features)
    table.save_to_disk(folder / "saved")

    monkeypatch.setattr(images, "to_file", None)  # Stored files are not decoded and encoded again.
    for source in (folder / "pandas.csv", folder / "json.csv", folder / "verl.parquet", folder / "saved", table):
        two, none, one = read(source)
        assert two == comparable({"prompt": user([shown(A), shown(B), text("Q")]), "images": [A, B]})
        assert none == {"prompt": user("Q"), "images": []}
        assert one["images"] == comparable([B])
    assert isinstance(table[0]["images"][0], PIL.Image.Image), "the caller's data set is unchanged"

    monkeypatch.undo()
    flipped = table.with_transform(lambda batch: batch | {"images": [[B.rotate(180)] for _ in batch["images"]]})
    assert read(flipped)[0]["images"] == comparable([B.rotate(180)])


def test_the_column_image_stays_a_single_one_for_rewards(folder):
    (row,) = read(write_lines(folder / "rows.jsonl", [{"question": "Q", "IMAGE": "pictures/a.png"}]))
    assert row == comparable({"prompt": user([shown(A), text("Q")]), "image": A, "images": [A]})


def test_images_take_their_places_in_order(folder):
    rng = random.Random(0)
    for _ in range(30):
        marks_in_text = rng.random() < 0.5
        messages, expected, column, pictures = [], [], [], []
        for number in range(rng.randint(1, 3)):
            content, parts = [], []
            for place in range(rng.randint(1, 3)):
                pictures.append(picture(len(pictures), 3, 2))
                words = f"{number}, {place}"
                parts += [shown(pictures[-1]), text(words)]
                if rng.random() < 0.3:
                    content += [shown(pictures[-1]), text(words)]
                else:
                    column.append(pictures[-1])
                    content += [text(f"<image>{words}")] if marks_in_text else [BARE, text(words)]
            answer = {"role": "assistant", "content": "No <image> here."}
            messages += [*user(content), answer]
            expected += [*user(parts), answer]
        (row,) = read([{"prompt": messages, "images": column}])
        assert row == comparable({"prompt": expected, "images": pictures})


def test_rows_with_completions_keep_their_images(folder):
    llava = [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]
    answer = [{"role": "assistant", "content": "A"}]
    (row,) = read([{"conversations": llava, "image": A}], SFT)
    assert (row["prompt"], row["completion"]) == (comparable(user([shown(A), text("\nQ")])), answer)

    other = [{"role": "assistant", "content": "B"}]
    sides = {"chosen": user("Q") + answer, "rejected": user("Q") + other}
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": "B", "images": [A]}, sides | {"images": [A]}]
    pairs.append(sides | {"prompt": user([shown(A), text("Q")])})
    expected = {"prompt": user([shown(A), text("Q")]), "chosen": answer, "rejected": other, "images": [A]}
    assert read(pairs, PAIR) == [comparable(expected)] * 3


def test_a_picture_is_read_as_a_person_sees_it():
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    turned = PIL.Image.Exif()
    turned[0x0112] = 6  # The camera was held so that the picture must be turned clockwise.
    clear = np.dstack([grey, grey, grey, np.where(grey < 100, 0, 255).astype(np.uint8)])
    cases = [
        (grey, {}, grey),
        (grey.astype(np.uint16) * 257, {}, grey),
        (clear, {}, np.where(grey < 100, 255, grey)),
        (grey, {"exif": turned}, np.rot90(grey, -1)),
    ]
    for stored, options, seen in cases:
        file = io.BytesIO()
        PIL.Image.fromarray(stored).save(file, "PNG", **options)
        expected = comparable([PIL.Image.fromarray(np.dstack([seen] * 3).astype(np.uint8))])
        for cell in (file.getvalue(), PIL.Image.open(file)):
            assert read([{"question": "Q", "image": cell}])[0]["images"] == expected


def test_each_bad_image_rejects_its_row_with_the_cause(folder, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 10_000)
    os.mkfifo(folder / "pipe.png")
    (folder / "cut.png").write_bytes(png(A)[:900])
    (folder / "page.png").write_text("<html>")
    (folder / "heavy.png").write_bytes(png(A) * 5)
    picture(0, 40, 40).save(folder / "wide.png")
    causes = {
        "gone.png": "No such file",
        "pipe.png": "no regular file",
        "pictures": "no regular file",
        "cut.png": "broken",
        "page.png": "no image in one of the formats",
        "heavy.png": "the limit is 10,000",
        "wide.png": "40 x 40 pixels",
        "data:image/png;base64,A": "base64 is broken",
        "a\0.png": "null",
        None: "missing",
    }
    rows = [{"question": "Q", "images": ["pictures/a.png", name]} for name in causes]
    rows += [{"question": "<image>Q", "images": None}, {"question": "Q", "images": ["pictures/a.png"]}]
    path = write_lines(folder / "rows.jsonl", rows)

    rejected = []
    assert len(read(path, reject=rejected.append)) == 1
    for number, (message, cause) in enumerate(zip(rejected, [*causes.values(), "column is empty"], strict=True), 1):
        assert message.startswith(f"{path}, row {number}: image ") and cause in message
    with pytest.raises(InputError, match=r"row 1: image 2 \(.*gone.png"):
        read(path)


@pytest.mark.parametrize(
    ("row", "sight", "message"),
    [
        ({"question": "<image><image>Q", "image": A}, Sight.IMAGES, "has 1 images .* 2 places"),
        ({"prompt": user([BARE, text("Q")])}, Sight.IMAGES, "has 0 images .* 1 places"),
        ({"prompt": user([shown(B), text("Q")]), "image": A}, Sight.IMAGES, "has 1 images .* 0 places"),
        ({"prompt": [*user("Q"), {"role": "assistant", "content": [BARE]}]}, Sight.IMAGES, "is the assistant's"),
        ({"question": "Q", "image": {"image": A, "max_pixels": 9}}, Sight.IMAGES, "model.image_processor_kwargs"),
        ({"question": "Q", "image": 7}, Sight.IMAGES, "an image should be a path"),
        ({"question": "Q", "images": "['a.png'"}, Sight.IMAGES, "not valid JSON"),
        ({"question": "Q", "Videos": ["a.mp4"]}, Sight.IMAGES, "the column Videos is set"),
        ({"question": "Q", "audio": "a.wav"}, Sight.IMAGES, "the column audio is set"),
        ({"prompt": user([{"type": "video_url", "video_url": "a"}])}, Sight.IMAGES, "type 'video_url'"),
        ({"question": "Q", "image": A}, Sight.UNUSED, "column image is set, but model.language_model_only"),
        ({"prompt": user([shown(A)])}, Sight.NONE, "has an image, but the model has no vision tower"),
    ],
)
def test_what_cannot_be_shown_is_refused_by_row(row, sight, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        read([row], sight=sight)


def test_a_tools_result_about_a_video_is_text_and_a_video_is_refused():
    found = [{"type": "video", "title": "Cats"}]
    (row,) = read([{"prompt": [*user("Q"), {"role": "tool", "content": found}]}])
    assert json.loads(row["prompt"][1]["content"]) == found
    with pytest.raises(InputError, match="part of type 'video'"):
        read([{"prompt": [*user("Q"), {"role": "tool", "content": [{"type": "video", "video": "a.mp4"}]}]}])


def test_for_a_model_of_text_the_columns_are_ordinary():
    row = {"prompt": "<image>", "image": "cat.png", "images": ["dog.png"], "video": "a.mp4"}
    assert read([row], sight=Sight.NONE) == [row]


def test_the_command_describes_images_and_names_rejected_rows(folder, capsys):
    rows = [{"question": "Q", "image": name} for name in ("pictures/a.png", "gone.png", "python:3.11")]
    assert not main(["data", str(write_lines(folder / "rows.jsonl", rows))])
    output, errors = capsys.readouterr()
    with_image, with_container = map(json.loads, output.splitlines())
    assert with_image["prompt"] == user([shown("<image of 37 x 22 pixels>"), text("Q")])
    assert with_container == {"prompt": user("Q"), "image": "python:3.11"}
    assert "row 2: image 1" in errors and "gone.png" in errors


class Pictures(BaseHTTPRequestHandler):
    """Answers by the path. Its picture is another one each time."""

    def do_GET(self):
        self.server.seen.append(self.path)
        name = self.path.partition("?")[0]
        redirects = {"/moved": "/a.png", "/away": f"http://localhost:{self.server.server_port}/a.png", "/loop": "/loop"}
        status = 302 if name in redirects else 404 if name == "/gone" else 200
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else status)
        self.send_header("Location", redirects.get(name, ""))
        self.end_headers()
        if name == "/a.png":
            self.wfile.write(png(picture(self.server.seen[:-1].count("/a.png"))))
        with contextlib.suppress(OSError):
            while name in ("/endless", "/slow") and not self.server.closing.wait(0.001):
                self.wfile.write(b"x" * (10_000 if name == "/endless" else 1))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(downloads, "_PAUSES_SECONDS", (0, 0))
    monkeypatch.setattr(downloads, "_failures", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.seen = []
        server.statuses = []
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_url_is_fetched_only_from_a_listed_host_and_only_once(server):
    rows = [{"question": "Q", "image": f"{server.url}/moved"}] * 2
    for hosts in ([], ["*.example.org"]):
        with pytest.raises(InputError, match=r"unless data\.image_hosts lists it"):
            read(rows, image_hosts=hosts)
    assert not server.seen
    assert [row["image"] for row in read(rows, image_hosts=["127.0.0.*"])] == comparable([A, A])
    assert server.seen == ["/moved", "/a.png"]


def test_a_fetch_is_bounded_and_its_error_shows_no_secret(server, monkeypatch):
    monkeypatch.setattr(downloads, "MAX_FILE_BYTES", 50_000)
    monkeypatch.setattr(downloads, "TIMEOUT_SECONDS", 1.0)
    monkeypatch.setattr(downloads, "_PAUSES_SECONDS", (0,))
    causes = {"gone": "404", "away": "from 'localhost'", "loop": "redirects", "endless": "50,000", "slow": "1 seconds"}
    with_password = server.url.replace("//", "//me:hush@")
    rows = [{"question": "Q", "image": f"{with_password}/{name}?signature=hush"} for name in causes]
    rejected = []
    assert not read(rows, reject=rejected.append, image_hosts=["127.0.0.1"])
    for message, cause in zip(rejected, causes.values(), strict=True):
        assert cause in message and "hush" not in message
    assert "/a.png" not in server.seen
    assert [server.seen.count(f"/{name}?signature=hush") for name in ("gone", "slow")] == [1, 2]


def test_a_passing_fault_is_tried_again_and_a_host_that_is_down_is_left_alone(server, monkeypatch):
    rows = [{"question": "Q", "image": f"{server.url}/a.png?{number}"} for number in range(10)]
    server.statuses += [429, 500]
    assert len(read(rows[:1], image_hosts=["127.0.0.1"])) == 1

    server.seen.clear()
    server.statuses += [503] * 12
    rejected = []
    assert not read(rows, reject=rejected.append, image_hosts=["127.0.0.1"])
    assert len(server.seen) == 12 and "4 downloads in a row" in rejected[-1] and "503" in rejected[-1]

    monkeypatch.setattr(downloads, "_REST_SECONDS", 0)
    assert len(read(rows, image_hosts=["127.0.0.1"])) == 10


def test_among_rows_with_images_one_without_any_is_a_chat_too():
    rows = [{"prompt": "2+2", "completion": "4", "image": None}, {"prompt": "count", "completion": "3", "image": A}]
    assert read(rows)[0]["prompt"] == read(rows, SFT)[0]["prompt"] == user("2+2")
    assert read(rows, SFT)[0]["completion"] == [{"role": "assistant", "content": "4"}]
    assert read(rows[:1])[0]["prompt"] == read(rows, chat=False)[0]["prompt"] == "2+2"


def test_ollamas_images_are_refused_where_the_tower_is_unused():
    with pytest.raises(InputError, match="language_model_only"):
        read([{"prompt": [{"role": "user", "content": "Q", "images": [A]}]}], sight=Sight.UNUSED)
