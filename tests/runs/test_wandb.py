"""--track with the real wandb, offline, checked by reading its log back."""

import os
from pathlib import Path

import pytest
import wandb
import yaml
from helpers import ROOT, flags, grpo, ppo, python, rows, tiny, train
from wandb_log import as_dict, read_log


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch, tmp_path):
    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    yield
    wandb.teardown()


def logged():
    wandb.teardown()
    return [list(read_log(path)) for path in sorted(Path("wandb").glob("offline-run-*/*.wandb"))]


def test_wandb_gets_the_rows_the_config_and_the_video(script):
    env = {"env_id": "CartPole-v1" if script is grpo else "Pendulum-v1", "env_kwargs": '{"max_episode_steps": 8}'}
    summary = train(script, **env, track=True, capture_video=True, wandb_project_name="lab", wandb_entity="team")
    (records,) = logged()
    *history, last = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [{key: value for key, value in row.items() if key[0] != "_"} for row in history] == rows()
    assert (last["global_step"], last["eval/episodic_return"]) == (summary["global_step"], summary["eval_return_mean"])
    assert list(Path("wandb").glob("offline-run-*/files/media/videos/*.gif"))
    config = as_dict(item for record in records for item in record.config.update)
    assert (config["env_id"], config["exp_name"], config["seed"]) == (env["env_id"], script.SCRIPT, 1)
    assert ("lab", "team") in [(record.run.project, record.run.entity) for record in records]
    assert ("*", "global_step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]


def test_a_resumed_run_on_an_oddly_named_env_keeps_its_wandb_id():
    train(grpo, track=True, run_dir=None)
    grpo.train(grpo.Args(resume=next(Path("runs").iterdir()), total_timesteps=200))
    ids = [record.run.run_id for records in logged() for record in records if record.HasField("run")]
    assert len(ids) >= 2
    assert len(set(ids)) == 1


def test_a_resumed_run_does_not_upload_an_earlier_video():
    train(ppo, env_id="CartPole-v1", env_kwargs='{"max_episode_steps": 8}', capture_video=True)
    ppo.train(ppo.Args(resume="run", total_timesteps=200, track=True, capture_video=False))
    assert (len(logged()), Path("run/video.gif").exists(), list(Path("wandb").rglob("*.gif"))) == (1, True, [])


def test_the_callers_own_run_is_left_open_and_untouched():
    with wandb.init(project="mine", config={"seed": 77}) as mine:
        train(grpo, track=True)
        assert wandb.run is mine
        assert (dict(mine.config), "global_step" in dict(mine.summary)) == ({"seed": 77}, False)
        mine.log({"still": 1})
    assert len(logged()) == 2


@pytest.mark.slow
def test_no_api_key_is_explained_before_training(tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_API_KEY")}
    env |= {"HOME": str(tmp_path), "NETRC": str(tmp_path / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    result = python(grpo.__file__, "--track", env=env, input="")
    assert result.returncode == 2
    assert "wandb login" in result.stderr
    assert "WANDB_MODE=offline" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(Path("runs").rglob("*.json"))


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.slow
def test_the_sweeps_command_lines_train(end, cli):
    sweep = yaml.safe_load((ROOT / "benchmarks/sweep.yaml").read_text())
    assert Path(ppo.__file__).name == sweep["program"]
    assert sweep["project"] == ppo.Args.wandb_project_name
    chosen = {
        name: spec["value"] if "value" in spec else (spec.get("values") or [spec["min"], spec["max"]])[end]
        for name, spec in sweep["parameters"].items()
    }
    words = [word for word in sweep["command"] if not word.startswith("$")] + flags(chosen)
    assert all(getattr(ppo.parse_args(words), name) == value for name, value in chosen.items())
    assert (
        cli(ppo, *words, *flags({key: tiny(ppo)[key] for key in ("total_timesteps", "num_envs", "eval_episodes")}))[0]
        == 0
    )
    assert any(sweep["metric"]["name"] in as_dict(record.history.item) for record in logged()[0])


def test_only_a_missing_login_is_advised_to_log_in(cli):
    status, _, error = cli(grpo, *flags(tiny(grpo, track=True, wandb_project_name="a/b")))
    assert (status, "a/b" in error, "wandb login" in error) == (2, True, False)
