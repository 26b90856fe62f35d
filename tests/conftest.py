import os

import pytest

pytest.register_assert_rewrite("helpers")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")

from helpers import SCRIPTS  # noqa: E402


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=SCRIPTS, ids=lambda script: script.SCRIPT)
def script(request):
    return request.param


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a script's `main` in this process. Returns its exit status, standard output and standard error."""

    def run(script, *words):
        monkeypatch.setattr("sys.argv", [script.__file__, *map(str, words)])
        capsys.readouterr()
        try:
            script.main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
