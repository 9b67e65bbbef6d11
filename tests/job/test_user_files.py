"""A run changes none of its inputs, and saves its settings as they were, but for secrets."""

import shutil

import pytest
import yaml

import megatron_grpo
from megatron_grpo import InputError
from megatron_grpo.config import load_config
from megatron_grpo.config.redaction import redacted
from megatron_grpo.config.secrets import may_be_same
from megatron_grpo.job.prepare import prepare_job
from megatron_grpo.runtime.faults import FAULTS_FILE
from megatron_grpo.runtime.status import STATUS_FILE, RunStatus, write_status
from tests.support.runs import merged, random_groups, replay_settings, run_command


@pytest.mark.slow
@pytest.mark.parametrize("way", ["itself", "symlink_to", "hardlink_to"])
def test_a_replay_of_the_runs_own_rollouts_is_refused(way, tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(1, 2, 2))
    (tmp_path / "run").mkdir()
    replay = own = shutil.copyfile(tmp_path / "replay.jsonl", tmp_path / "run" / "rollouts.jsonl")
    if way != "itself":
        getattr(replay := tmp_path / "link.jsonl", way)(own)
    result = run_command(merged(settings, rollout={"replay": replay}))
    assert result.returncode == 2 and "rollout.replay is" in result.stderr
    assert own.read_bytes() == (tmp_path / "replay.jsonl").read_bytes()


@pytest.mark.parametrize("place", ["hf", "checkpoints/start"])
def test_a_model_that_the_run_would_replace_is_refused(place, tmp_path, tiny):
    model = shutil.copytree(tiny, tmp_path / "run" / place)
    with pytest.raises(InputError, match=r"model\.path is .* but this run writes to"):
        prepare_job(load_config(replay_settings(tmp_path, model, random_groups(1, 2, 2))))


def test_the_record_of_faults_and_the_status_take_the_place_of_no_file_of_the_users(tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(1, 2, 2), output_dir=tmp_path)
    write_status(tmp_path, RunStatus(state="failed", time=0, node="", pid=1))
    replay = shutil.copyfile(tmp_path / "replay.jsonl", tmp_path / FAULTS_FILE)
    prepare_job(load_config(settings))
    with pytest.raises(InputError, match=r"rollout\.replay is .* but this run writes to"):
        prepare_job(load_config(merged(settings, rollout={"replay": replay})))
    (tmp_path / STATUS_FILE).write_text('{"mine": 1}')
    with pytest.raises(InputError, match="was not written by a run"):
        prepare_job(load_config(settings))


@pytest.mark.slow
def test_the_users_config_in_the_output_folder_stays_as_it_is(tmp_path, tiny):
    settings = replay_settings(tmp_path, tiny, random_groups(2, 2, 2), output_dir=".", max_steps=1)
    (file := tmp_path / "config.yaml").write_text(text := f"# Mine\n{yaml.safe_dump(settings)}")
    megatron_grpo.train(file)
    megatron_grpo.train(merged(settings, output_dir=tmp_path, max_steps=2))  # It is kept without being the input, too.
    assert file.read_text() == text and load_config(tmp_path / "config.resolved.yaml").max_steps == 2


def test_only_secrets_are_redacted():
    kept = {"system_prompt": "Use sorted(x, key=operator.itemgetter(1)), token=next_token_value.", "key": "answer"}
    kept |= {"sort_key": "label", "stop_token": "<|endoftext|>", "api_key_env": "JUDGE_KEY", "tokenizer": "a/b-7b-v0.2"}
    assert redacted(kept) == kept
    assert not may_be_same(redacted({"key": "answer"}), redacted({"key": "label"}))
    secrets = {"api_key": "abc", "Password": "x", "token": "9f8a7b6c5d4e3f2a1b0c", "note": "sk-" + "a1" * 20}
    assert redacted(secrets) == dict.fromkeys(secrets, "<redacted>")
    assert redacted("https://judge/v1?key=a1b2c3d4e5&n=1") == "https://judge/v1?key=<redacted>&n=1"


@pytest.mark.parametrize("data", [{"system_prompt": "key=<redacted>"}, {"chat_template_kwargs": {"a": ["<redacted>"]}}])
def test_a_redacted_value_is_refused_in_any_setting(data, tiny):
    with pytest.raises(InputError, match=rf"data\.{next(iter(data))} holds <redacted>"):
        prepare_job(load_config({"model": {"path": str(tiny)}, "rewards": ["math"], "data": data}))


@pytest.mark.slow
def test_a_refusal_inside_a_rank_exits_with_2(tmp_path, tiny):
    groups = random_groups(1, 2, 2)
    groups[1]["completions"][0]["token_ids"][0] = 10**6
    result = run_command(replay_settings(tmp_path, tiny, groups, parallel={"data": 2}))
    assert result.returncode == 2 and "line 2: token id 1000000" in result.stderr and "Traceback" not in result.stderr
