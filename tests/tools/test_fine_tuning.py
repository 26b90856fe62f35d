"""benchmarks/fine_tuning.py."""

from pathlib import Path

import fine_tuning
import pytest
from helpers import ROOT, checkpoint


@pytest.mark.slow
def test_each_row_starts_from_its_first_agent(monkeypatch, capsys):
    monkeypatch.setattr(fine_tuning, "CHANGES", {name: (*row[:2], 1) for name, row in fine_tuning.CHANGES.items()})
    monkeypatch.setattr(fine_tuning, "UNCHANGED", {"Pendulum-v1": 512})
    fine_tuning.main(fine_tuning.Args(ROOT / "ppo_continuous.py", (1,), steps=1, lengths=(512,), out=Path("runs")))
    assert capsys.readouterr().out.count("\n| ") == 5 + 2
    tuned = checkpoint("runs/ppo_continuous/Pillar/tuned-1/seed-1")
    assert tuned["settings"]["init_from"].endswith("Salary/first/seed-1")
    assert checkpoint("runs/ppo_continuous/Pendulum-v1/longer-512/seed-1")["global_step"] == 1024
