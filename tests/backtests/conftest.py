import tempfile

import pytest


@pytest.fixture(autouse=True)
def progress_folder(tmp_path_factory, monkeypatch):
    """Where a backtest keeps its store, which is not where the test's own files are."""
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
