"""What becomes of the images that a run has fetched."""

from unittest import mock

import pytest

from megatron_grpo.training import loop


@pytest.mark.parametrize("ending", ["finished", "failed"])
def test_only_a_finished_run_removes_its_downloads(ending, tmp_path, monkeypatch):
    (tmp_path / "downloads").mkdir()
    (tmp_path / "downloads" / "image").touch()
    monkeypatch.setattr(loop, "activity", mock.Mock())
    loop.Trainer._close(mock.Mock(_logs=tmp_path, _world=mock.Mock(rank=0)), "The end", ending)
    assert (tmp_path / "downloads").exists() == (ending != "finished")
