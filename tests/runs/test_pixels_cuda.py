"""ppo_pixels.py on a GPU."""

import pytest
import torch
from pixel_helpers import checkpoint, rows, small, train
from torch.testing import assert_close

import ppo_pixels as pixels


@pytest.mark.simulated
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("settings", [small("Robot"), small("Lamp", box=True)], ids=["robot", "box"])
def test_a_gpu_trains_as_the_cpu_does_and_its_run_moves_between_them(settings, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings = settings | {"total_timesteps": 1, "update_epochs": 1, "num_minibatches": 1}
    train(settings)
    train(settings, run_dir="gpu", cuda=True)
    assert rows("gpu")[0] == pytest.approx(rows()[0], abs=1e-3)
    for index, state in checkpoint()["soap"]["state"].items():  # a basis is not unique, but its covariance is
        assert_close(
            checkpoint("gpu")["soap"]["state"][index]["covariances"], state["covariances"], atol=1e-4, rtol=1e-2
        )
    pixels.train(pixels.Args(resume="gpu", total_timesteps=100))
    assert pixels.train(pixels.Args(resume="gpu", total_timesteps=200, cuda=True))["global_step"] >= 200
