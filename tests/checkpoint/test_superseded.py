"""What a job would overwrite, cut or delete is kept. None of these tests starts a rank."""

import io
from types import SimpleNamespace

import pandas as pd
import pytest

from megatron_grpo import cli
from megatron_grpo.checkpoint import folder
from megatron_grpo.checkpoint.publish import publish_model
from megatron_grpo.checkpoint.saver import Saver
from megatron_grpo.config import load_config
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.state import SavedState
from tests.metrics.test_completions import make_log
from tests.support.runs import make_config, read_lines, write_lines


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def texts(root):
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}


def test_a_new_model_takes_the_place_of_the_old_one_and_of_nothing_else(tmp_path):
    old = {"config.json": "edited", "model-00001-of-00002.safetensors": "old", "chat_template.jinja": "old"}
    mine = {"README.md": "mine", ".git/HEAD": "mine", "model.q4.gguf": "mine", "results/gsm8k.json": "mine"}
    new = {"config.json": "new", "model.safetensors": "new"}
    write(tmp_path / "hf", old | mine)
    for _ in range(2):
        publish_model(write(tmp_path / "hf.partial", new), tmp_path / "hf")
    assert texts(tmp_path / "hf") == new | mine
    assert texts(tmp_path / "superseded" / "hf.1") == old
    assert texts(tmp_path / "superseded" / "hf.2") == new


def test_a_folder_that_a_link_leads_to_is_left_alone(tmp_path):
    old = {"config.json": "old", "README.md": "mine"}
    write(tmp_path / "elsewhere", old)
    (tmp_path / "hf").symlink_to("elsewhere")
    publish_model(write(tmp_path / "hf.partial", {"config.json": "new"}), tmp_path / "hf")
    assert texts(tmp_path / "elsewhere") == texts(tmp_path / "superseded" / "hf.1") == old
    assert texts(tmp_path / "hf") == {"config.json": "new"}


def test_pruning_deletes_only_what_a_run_wrote(tmp_path):
    root = tmp_path / "checkpoints"
    for step in range(2, 6):
        partial = write(root / "partial", {"state/origin.msgpack": "ours"})
        files = folder.seal_files(partial, [partial / "state/origin.msgpack"])
        folder.commit(partial, root / f"iter_000000{step}", folder.Manifest(1, step, None, files), str(step))
    write(root, {"iter_0000001/weights.pt": "another program's", "iter_0000003/hf/config.json": "mine"})
    (root / "iter_0000002").rename(tmp_path / "archive")
    (root / "iter_0000002").symlink_to(tmp_path / "archive")

    folder.prune(root, keep=1, keep_best=False)
    assert folder.saved_steps(root) == [5, 2, 1] and (tmp_path / "archive" / "manifest.json").exists()
    assert texts(tmp_path / "superseded") == {"iter_0000003.1/hf/config.json": "mine"}


def test_the_best_is_chosen_among_scores_that_were_measured_alike(tmp_path):
    root = tmp_path / "checkpoints"
    for step, (score, since) in enumerate([(0.9, 0), (0.8, 0), (0.5, 3), (0.4, 3), (0.7, 3), (None, 3)], 1):
        partial = write(root / "partial", {"file": ""})
        folder.commit(partial, root / f"iter_000000{step}", folder.Manifest(1, step, score, {}, since), str(step))
    settings = make_config(checkpoint={"keep_best": True}).checkpoint
    world = SimpleNamespace(for_another_thread=lambda: None, all_gather_object=lambda value, kind: [value])

    def is_best(score, step, changed=(), edited=()):
        saved = SavedState(root / f"iter_000000{step}", step, dict.fromkeys(changed), list(edited))
        return Saver(settings, root, world, None, None, saved).due(step + 1, score)

    assert is_best(0.75, 6) and not is_best(0.6, 6, changed=["eval.steps", "parallel.data"])
    assert is_best(0.6, 4)  # The run has gone back to before its best step.
    assert is_best(0.1, 2)  # An earlier release left failures out.
    assert is_best(0.1, 6, changed=["eval.path"]) and is_best(0.1, 6, edited=["rewards.0.function"])
    folder.prune(root, keep=1, keep_best=True)
    assert folder.saved_steps(root) == [6, 5, 1]


def test_a_job_that_goes_back_keeps_the_later_logs_and_the_earlier_settings(tmp_path):
    def job(seed, steps_done, steps):
        reporter = Reporter(make_config(output_dir=tmp_path, seed=seed), io.StringIO(), active=True)
        reporter.start("cpu", steps_done)
        for step in steps:
            reporter.step(step, {"loss": seed, "time/step": 1})
            reporter.completions(make_log(step))
        reporter.finish("", "finished")

    job(1, 0, [1, 2, 3])
    job(2, 1, [2])
    kept = tmp_path / "superseded"
    for path, expected in (
        (tmp_path / "metrics.jsonl", [(1, 1), (2, 2)]),
        (kept / "metrics.1.jsonl", [(2, 1), (3, 1)]),
    ):
        assert [(line["step"], line["loss"]) for line in read_lines(path)] == expected
    assert [load_config(path).seed for path in (tmp_path / "config.yaml", kept / "config.1.yaml")] == [2, 1]
    assert set(pd.read_parquet(kept / "completions.1")["step"]) == {1, 2, 3}


@pytest.mark.parametrize("name", ["report.html", "metrics.jsonl"])
def test_a_report_replaces_only_a_report(name, tmp_path, capsys):
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, "loss": 0.5}])
    write(tmp_path, {"report.html": "<!doctype html><title>Mine</title>"})
    before = texts(tmp_path)
    assert cli.main(["report", str(tmp_path), "-o", str(tmp_path / name)]) == 2
    assert "is not an earlier report" in capsys.readouterr().err and texts(tmp_path) == before


def test_conversion_refuses_a_folder_with_a_download_under_way(tmp_path, tiny, capsys):
    write(tmp_path, {"data.partial": "mine"})
    assert cli.main(["convert", str(tiny), str(tmp_path), "--to", "hf"]) == 2
    assert "is not empty" in capsys.readouterr().err
