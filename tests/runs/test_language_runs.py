"""How grpo_language.py keeps a run: stopping, resuming, saved formats and wandb."""

import json
import shutil
import sys
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch
import transformers
from tiny_models import contents, flags, read_lines, rows, save_model, small, trained_weights, weights, write_task
from torch.testing import assert_close

import grpo_language as language

TESTS = Path(__file__).parents[1]


@pytest.fixture
def settings():
    return small(task=write_task("len(set(completion))"), kl_coef=0.1)


def test_a_users_task_is_learned_and_saved_for_transformers(cli):
    task = write_task("completion.count('7') / 3")
    status, output, _ = cli(language, *flags(small(task=task, iterations=50, learning_rate=1e-2, max_new_tokens=3)))
    assert (status, output.splitlines()[-1]) == (0, "Evaluation: mean return 1.000 ± 0.000 over 9 episodes")
    assert rows()[0]["charts/episodic_return"] < 0.3
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.decode(model.generate(**tokenizer("12", return_tensors="pt"), max_new_tokens=3)[0]) == "12777"
    assert Path("run/curve.png").exists()


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_stopped_by_ctrl_c_resumes_as_if_unbroken(settings, lora_rank, cli):
    settings |= {"env_id": "text_envs:Fragile-v0", "task": "sort", "lora_rank": lora_rank}
    language.train(language.Args(**settings | {"run_dir": "unbroken"}))
    Path("trouble").write_text("SIGINT")
    status, output, error = cli(language, *flags(settings))
    assert (status, "--resume run" in output, "Traceback" in error, len(rows())) == (130, True, False, 1)
    Path("trouble").unlink()
    assert cli(language, "--resume", "run")[0] == 0
    assert rows() == rows("unbroken")
    assert Path("run/model/model.safetensors").read_bytes() == Path("unbroken/model/model.safetensors").read_bytes()


def test_a_finished_run_is_not_overwritten(settings, cli):
    language.train(language.Args(**settings))
    before = contents()
    for words, cause in [
        (flags(settings), "already holds a run"),
        (["--resume", "run", "--task", "larger"], "--task larger conflicts"),
        (["--resume", "run", "--kl-coef", "0"], "--kl-coef 0.0 conflicts"),  # typed, and equal to its default
        (["--resume", "run", "--iterations", "2"], "conflicts with the run's 3 iterations"),
        (["--resume", "run", "--run-dir", "other"], "goes on in the run's folder"),
        (["--evaluate", "run", "--run-dir", "other"], "takes no --run-dir"),
    ]:
        status, _, error = cli(language, *words)
        assert (status, cause in error, contents() == before) == (2, True, True), error
    with filelock.FileLock("run/.lock"):
        assert "in use by another process" in cli(language, "--resume", "run", "--iterations", 4)[2]
    assert (cli(language, "--resume", "run", "--iterations", 4)[0], len(rows())) == (0, 4)

    damaged = bytearray(Path("run/checkpoint.pt").read_bytes())
    damaged[len(damaged) // 2 : len(damaged) // 2 + 300] = b"\xff" * 300
    Path("run/checkpoint.pt").write_bytes(damaged)
    before = contents()
    status, _, error = cli(language, "--resume", "run")
    assert (status, "damaged" in error, contents() == before) == (2, True, True)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_knows_its_base_model_by_its_weights(settings, lora_rank, cli):
    summary = language.train(language.Args(**settings, lora_rank=lora_rank))
    Path("tiny").rename("moved")
    save_model(initializer_range=0.21)
    before = contents()
    adapter = [["--model", "run/adapter", "--iterations", 0]] if lora_rank else []
    for words in ["--evaluate", "run"], ["--resume", "run", "--iterations", 4], *adapter:
        status, _, error = cli(language, *words)
        assert (status, "other weights" in error, contents() == before) == (2, True, True), error
    assert language.train(language.Args(evaluate="run", model="moved")).items() <= summary.items()
    assert cli(language, "--evaluate", "run", "--model", "moved", "--dtype", "bfloat16", "--seed", 2)[0] == 0
    assert cli(language, "--resume", "run", "--model", "moved", "--iterations", 4)[0] == 0
    assert cli(language, "--evaluate", "run")[0] == 0


def test_a_folder_whose_first_save_was_killed_can_be_used_again(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(torch, "save", lambda _, file: sys.exit(file.write(b"half")))
        language.train(language.Args(**settings))
    assert contents()
    assert (
        language.train(language.Args(**settings), callback=lambda row: False)["global_step"] == rows()[0]["global_step"]
    )


def test_a_slow_disk_takes_under_a_tenth_of_the_run(settings, monkeypatch):
    """On this clock, an iteration takes 30 seconds and a save 100."""
    clock, saves = [1.0], []

    def passing(seconds, function):
        def timed(*given):
            clock[0] += seconds
            return function(*given)

        return timed

    monkeypatch.setattr(language, "time", SimpleNamespace(monotonic=lambda: clock[0], strftime=time.strftime))
    monkeypatch.setattr(torch, "save", passing(100, lambda *_: saves.append(clock[0])))
    monkeypatch.setattr(language, "update", passing(30, lambda *_: {"charts/tied_groups": 0}))
    language.train(language.Args(**settings | {"iterations": 100, "n_groups": 1, "max_new_tokens": 1}))
    assert len(saves) == 3 and 100 * len(saves) < clock[0] / 10


def test_a_resume_reads_the_whole_checkpoint_once_and_its_config_gives_the_same_settings(settings, cli, monkeypatch):
    language.train(language.Args(**settings))
    assert language.load_args("run/config.json") == language.load_args("run")
    checks, testzip = [], zipfile.ZipFile.testzip
    monkeypatch.setattr(zipfile.ZipFile, "testzip", lambda archive: checks.append(1) or testzip(archive))
    assert (cli(language, "--resume", "run", "--iterations", 4)[0], len(checks)) == (0, 1)


def test_running_out_of_memory_in_the_merge_loses_nothing(settings, monkeypatch):
    def merged(_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(language, "merged", merged)
        language.train(language.Args(**settings, lora_rank=2))
    summary = json.loads(Path("run/summary.json").read_text())
    assert Path("run/adapter/adapter_model.safetensors").exists()
    assert language.train(language.Args(resume="run")) == summary
    assert Path("run/model/model.safetensors").exists()


def test_every_embedding_is_frozen_unless_a_saved_run_has_trained_it():
    save_model(kind="gpt2")  # whose positions are a second table
    policy, name = language.Policy(language.Args(model="tiny")), "model.transformer.wpe.weight"
    assert not any("wte" in each or "wpe" in each for each in policy.trained())
    moved = policy.get_parameter(name).detach() + 1
    policy.load_state_dict(policy.state_dict() | {name: moved})
    assert_close(policy.state_dict()[name], moved)


def test_groups_that_keep_tying_are_explained(cli):
    assert "nothing can be learned" in cli(language, *flags(small(task=write_task("0"), iterations=10)))[1]
    assert {row["charts/tied_groups"] for row in rows()} == {1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--group-size 1", "--group-size is 1"),
        ("--temperature nan", "--temperature is nan"),
        ("--resume nowhere", "nowhere is missing"),
        (f"--evaluate {TESTS / 'toys/text_envs.py'}", "damaged"),
    ],
    ids=range(4),
)
def test_a_wrong_flag_is_named(words, cause, cli):
    status, _, error = cli(language, *words.split(" ", 1))
    assert (status, cause in error, list(Path().iterdir())) == (2, True, []), error


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, error = cli(language)
    assert (status, "pip install transformers" in error) == (2, True)


@pytest.mark.parametrize("release", ["release_1fb647e", "format_3", "format_4", "format_5"])
def test_a_saved_run_scores_the_same_and_resumes(release, cli):
    shutil.copytree(TESTS / "released" / release / "grpo_language", ".", dirs_exist_ok=True)
    expected, saved_rows, before = json.loads(Path("expected.json").read_text()), rows(), weights()
    if release not in ("format_4", "format_5"):  # which know their base by a checksum
        assert "--model must stay base" in cli(language, "--evaluate", "run", "--model", "other")[2]
    summary = language.train(language.Args(evaluate="run"))
    for key in "eval_return_mean", "eval_return_std":
        assert summary[key] == pytest.approx(expected["summary"][key])
    conversations = read_lines("run/evaluations.jsonl")[-1]["conversations"]
    assert {first["content"]: last["content"] for first, last in conversations} == expected["completions"]

    assert cli(language, "--resume", "run", "--iterations", len(saved_rows) + 1)[0] == 0
    assert rows()[:-1] == saved_rows and rows()[-1]["global_step"] > saved_rows[-1]["global_step"]
    saved = language.read_checkpoint("run")
    assert saved["settings"]["demonstrations"] == (release != "release_1fb647e")
    assert {state["step"].item() for state in saved["optimizer"]["state"].values()} == {len(rows())}
    for name in trained_weights():
        assert_close(saved["agent"][name], before[name], atol=0.01, rtol=0)


@pytest.mark.slow
def test_wandb_gets_the_rows_and_a_table(settings, monkeypatch, tmp_path):
    import wandb
    from wandb_log import as_dict, read_log

    for name in "WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    language.train(language.Args(**settings | {"iterations": 1, "track": True}))
    wandb.teardown()
    (log,) = Path("wandb").glob("offline-run-*/*.wandb")
    (table,) = Path("wandb").glob("offline-run-*/files/media/table/*")
    first = next(as_dict(record.history.item) for record in read_log(log) if record.HasField("history"))
    assert first.items() >= read_lines("run/metrics.jsonl")[0].items()
    assert len(json.loads(table.read_text())["data"]) == 12


@pytest.mark.slow
def test_the_real_model_learns_to_stop_and_to_sort():
    summary = language.train(language.Args(iterations=8, n_groups=4, group_size=4, eval_episodes=20, run_dir="run"))
    assert summary["eval_return_mean"] > rows()[0]["charts/episodic_return"] + 0.1
    assert summary["eval_cut_mean"] < 0.2 < rows()[0]["charts/cut"]
