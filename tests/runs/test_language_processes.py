"""grpo_language.py under torchrun, on loopback."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import TEMPLATE, flags, gradients, groups_of, read_lines, rows, save_model, small, small_args, torchrun
from torch.testing import assert_close

import grpo_language as language

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback device")]


def steps():
    """The gradient and metrics when token counts differ, when the first process's groups tie, and when it has none."""
    args = small_args(env_id="text_envs:Chat-v0", n_groups=4)
    policy, found = language.Policy(args), []
    mute = json.dumps({"mute": language.make_task(args).training_seeds[:2]})
    for settings in {}, {"loss_mean": "episode", "ent_coef": 0.1}, {"env_kwargs": mute}, {"n_groups": 1}:
        args = small_args(**{"env_id": "text_envs:Chat-v0", "n_groups": 4} | settings)
        groups = groups_of(policy, args)
        lengths = language.gathered([sum(episode.length for group in groups for episode in group)])
        found.append((lengths, *gradients(policy, groups, args)))
    return found


def test_two_processes_take_the_same_step_as_one():
    save_model(template=TEMPLATE)
    result = torchrun(2, __file__)
    assert result.returncode == 0, result.stderr
    alone = steps()
    assert alone[2][2]["charts/tied_groups"] == 0.5
    for rank in 0, 1:
        for (lengths, *shared), ([total], *expected) in zip(torch.load(f"{rank}.pt"), alone, strict=True):
            assert lengths[0] != lengths[1] and sum(lengths) == total
            assert_close(shared, expected, atol=1e-6, rtol=1e-4, check_dtype=False)


def test_a_process_that_dies_ends_the_job_which_resumes_with_any_number():
    save_model(template=TEMPLATE)
    settings = small(env_id="text_envs:Fragile-v0", lora_rank=2)
    expected = language.train(language.Args(**settings | {"run_dir": "unbroken"}))
    Path("trouble").write_text("SIGKILL")
    result = torchrun(2, language.__file__, *flags(settings))
    assert result.returncode and "SIGKILL" in result.stderr and not Path("run/summary.json").exists()
    Path("trouble").unlink()
    result = torchrun(3, language.__file__, "--resume", "run")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Run folder") == result.stdout.count("Evaluation") == 1
    assert rows() == [pytest.approx(row, abs=1e-4) for row in rows("unbroken")]
    assert [row["eval_return_mean"] for row in read_lines("run/evaluations.jsonl")] == [expected["eval_return_mean"]]


def test_ctrl_c_ends_every_process_without_a_traceback():
    Path("trouble").write_text("launcher")
    result = torchrun(2, language.__file__, *flags(small(env_id="text_envs:Fragile-v0", iterations=10**4)))
    assert (result.returncode, "Traceback" in result.stderr) == (130, False), result.stderr
    assert "--resume run" in result.stdout


if __name__ == "__main__":
    with language.joined_processes(language.Args()):
        torch.save(steps(), f"{os.environ['RANK']}.pt")
