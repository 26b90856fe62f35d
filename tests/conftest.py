import os
import re
import signal

import pytest

pytest.register_assert_rewrite("helpers")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a suite started in the background inherits an ignored Ctrl-C

from helpers import SCRIPTS, name_of  # noqa: E402


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_curve(request, monkeypatch):
    """Drawing takes longer than a test's whole run, so only tests marked `draws` do it."""
    if not request.node.get_closest_marker("draws"):
        for script in SCRIPTS:
            monkeypatch.setattr(script.Run, "draw_curve", lambda run: run.folder / "curve.png")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so there a test may skip only for want of a GPU."""
    report = yield
    if report.skipped and os.getenv("CI") and not re.search("CUDA|GPU", str(report.longrepr)):
        report.outcome, report.longrepr = "failed", f"CI may not skip this test: {report.longrepr}"
    return report


def pytest_generate_tests(metafunc):
    """Shared behaviour runs on GRPO and PPO. The other two hold the same text, and are left to the slow tests."""
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "script" in metafunc.fixturenames and not any("script" in names for names in named):
        quick = SCRIPTS if metafunc.definition.get_closest_marker("every_script") else SCRIPTS[:2]
        cases = [pytest.param(script, marks=() if script in quick else pytest.mark.slow) for script in SCRIPTS]
        metafunc.parametrize("script", cases, ids=name_of)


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
