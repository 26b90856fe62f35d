"""grpo_language.py on a GPU, with tiny models."""

import sys
from dataclasses import replace

import pytest
import torch
from tiny_models import (
    KINDS,
    TEMPLATE,
    flags,
    gradients,
    groups_of,
    rows,
    save_model,
    small,
    small_args,
    torchrun,
    trained_weights,
    write_task,
)
from torch.testing import assert_close

import grpo_language as language

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CHAT = "text_envs:Chat-v0"


@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_samples_and_steps_as_the_cpu_does(kind, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    save_model(kind=kind, template=TEMPLATE)
    args = small_args(env_id=CHAT, ent_coef=0.1, piece_tokens=40)
    on_cpu, on_gpu = language.Policy(args), language.Policy(replace(args, cuda=True))
    groups = groups_of(on_gpu, args)
    expected = [[episode.messages for episode in group] for group in groups_of(on_cpu, args)]
    assert [[episode.messages for episode in group] for group in groups] == expected
    found = gradients(on_gpu, groups, args)[0]
    assert all(gradient.is_cuda for gradient in found.values())
    assert_close(found, gradients(on_cpu, groups, args)[0], atol=1e-4, rtol=1e-2, check_device=False)


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.simulated)])
def test_a_short_gpu_run_resumes_as_if_unbroken(lora_rank):
    settings = small(env_id=CHAT, cuda=True, lora_rank=lora_rank, kl_coef=0.1, iterations=2, n_groups=1)
    settings |= {"max_new_tokens": 3, "eval_episodes": 1}
    language.train(language.Args(**settings | {"run_dir": "unbroken"}))
    language.train(language.Args(**settings), callback=lambda row: False)
    assert len(rows()) == 1
    language.train(language.Args(resume="run", cuda=True))
    assert rows() == [pytest.approx(row, abs=1e-4) for row in rows("unbroken")]
    assert_close(trained_weights(), trained_weights("unbroken"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_gpu_run_learns_and_moves_between_devices(dtype, lora_rank):
    task = write_task("completion.count('7') / 3")
    settings = {"task": task, "dtype": dtype, "lora_rank": lora_rank, "kl_coef": 0.001, "max_new_tokens": 3}
    summary = language.train(small_args(**settings, cuda=True, iterations=60, group_size=8, learning_rate=5e-3))
    assert summary["eval_return_mean"] > rows()[0]["charts/episodic_return"] + 0.4
    exported = language.train(small_args(task=task, model="run/model", iterations=0, max_new_tokens=3))
    assert exported["eval_return_mean"] == pytest.approx(summary["eval_return_mean"], abs=0.12)
    language.train(language.Args(resume="run", iterations=61))
    language.train(language.Args(resume="run", iterations=62, cuda=True))
    assert len(rows()) == 62


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL is for Linux")
def test_torchrun_with_nccl_on_up_to_two_gpus():
    settings = small(env_id=CHAT, cuda=True)
    language.train(language.Args(**settings | {"run_dir": "alone"}))
    result = torchrun(min(2, torch.cuda.device_count()), language.__file__, *flags(settings))
    assert result.returncode == 0, result.stderr
    assert rows()[0] == pytest.approx(rows("alone")[0], abs=1e-3)
