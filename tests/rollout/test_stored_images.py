"""The images of a rollout file."""

import json

import pytest

from megatron_grpo.config import load_config
from megatron_grpo.errors import InputError
from megatron_grpo.families import read_architecture
from megatron_grpo.images.processor import ImageProcessor
from megatron_grpo.records import Turn
from megatron_grpo.rollout.files import RolloutFile
from megatron_grpo.serialization import encode_json
from tests.support import vision_runs, vlms
from tests.support.runs import ints, replay_settings


@pytest.fixture
def groups(tmp_path, vision_models):
    return vision_runs.groups_with_images(tmp_path, vision_models("qwen3_vl"), 1, 4, 2, with_turns=True)


def open_file(tmp_path, folder, groups, sees=True):
    config = load_config(replay_settings(tmp_path, folder, groups))
    model = read_architecture(folder)
    return RolloutFile(config.rollout.replay, config, model, ImageProcessor(folder, model.vision, {}) if sees else None)


def test_a_group_has_its_files_only_where_it_is_held(tmp_path, groups, vision_models):
    file = open_file(tmp_path, vision_models("qwen3_vl"), groups)
    offset = file.offsets[1][2]
    paths = groups[2]["images"] + groups[2]["completions"][0]["turns"][0]["images"]
    assert [image.data for image in file.read(offset).all_images()] == [(tmp_path / p).read_bytes() for p in paths]
    assert [image.data for image in file.read(offset, with_files=False).all_images()] == [b""] * 3
    assert file.limits.largest_image == (15, 37, 22)

    vlms.picture(99, 17, 40).save(tmp_path / paths[0])
    with pytest.raises(InputError, match="has changed since the run began"):
        file.read(offset)


FAULTS = {
    "line 1: cannot use the image 'gone.png': cannot read it: No such": lambda groups: groups[0].update(
        images=["gone.png"]
    ),
    "line 2: cannot use the image 'replay.jsonl': it is no image": lambda groups: groups[1].update(
        images=["replay.jsonl"]
    ),
    "line 3: the prompt has 19 placeholders, .* makes 10 of its 1 images": lambda groups: groups[2]["images"].pop(),
    "line 3: the prompt has other tokens among .* in order": lambda groups: groups[2]["images"].reverse(),
    "line 1: the prompt has 15 placeholders, .* makes 0": lambda groups: (
        groups[0].pop("images"),
        groups[0]["completions"][0].pop("turns"),
    ),
    "line 1: .*Expected a file's path": lambda groups: groups[0].update(images=[3]),
    "line 4: completion 1 has a token that is among the group's suppressed_ids": lambda groups: groups[3].update(
        suppressed_ids=groups[3]["completions"][0]["token_ids"][:1]
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_line_is_refused_with_its_cause(message, tmp_path, groups, vision_models):
    FAULTS[message](groups)
    with pytest.raises(InputError, match=message):
        open_file(tmp_path, vision_models("qwen3_vl"), groups)


def test_a_model_without_a_tower_refuses_images(tmp_path, groups, vision_models):
    with pytest.raises(InputError, match="line 1: it has images, but the model has no vision tower"):
        open_file(tmp_path, vision_models("qwen3_vl"), groups, sees=False)


def test_a_line_without_images_names_none():
    turn = {"start": 0, "token_ids": [3], "follows": "history"}
    assert json.loads(encode_json(Turn(0, ints([3])))) == turn
