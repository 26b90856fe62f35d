import os
import re
import signal

import pytest

pytest.register_assert_rewrite("helpers")
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a suite started in the background inherits an ignored Ctrl-C

from helpers import SCRIPTS, name_of, ppo  # noqa: E402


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
    named = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "script" in metafunc.fixturenames and not any("script" in names for names in named):
        metafunc.parametrize("script", SCRIPTS, ids=name_of)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The main scripts share most of their text. So where a test has a case for PPO, the others' are slow."""

    def script_of(item):
        return item.callspec.params.get("script") if hasattr(item, "callspec") else None

    has_ppo = {item.function for item in items if script_of(item) is ppo}
    for item in items:
        is_repeat = item.function in has_ppo and script_of(item) in SCRIPTS and script_of(item) is not ppo
        if is_repeat and not item.get_closest_marker("every_script"):
            item.add_marker(pytest.mark.slow)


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
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return status, *capsys.readouterr()

    return run
