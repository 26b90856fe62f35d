"""benchmark.sh as a job array on a real one-node Slurm. Opt in with `python -m pytest -m slurm`, as root."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, background, checkpoint, has_rows, rows, wait_until

pytestmark = pytest.mark.slurm

# No authentication, so loopback only. These settings suit a test, never a cluster.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MpiDefault=none
MailProg=/bin/true
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES State=UP
"""


def slurm(*words, **kwargs):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=60, **kwargs).stdout.strip()


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    Path("slurm.conf").write_text(CONFIG.format(host=socket.gethostname().split(".")[0], ports=ports, folder=tmp_path))
    Path("state").mkdir()
    Path("spool").mkdir()
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("PYTHON", sys.executable)
    with open("daemons.log", "w") as log:
        output = {"stdout": log, "stderr": log}
        with background("slurmctld", "-D", **output), background("slurmd", "-D", "-N", "localhost", **output):
            wait_until(lambda: slurm("sinfo", "-h", "-o", "%t") == "idle")
            yield
            slurm("scancel", "--partition=main")
            wait_until(lambda: not slurm("squeue", "-h"))


@pytest.mark.usefixtures("cluster")
def test_each_task_runs_one_seed_and_a_requeued_task_resumes(tmp_path):
    options = "--rows", "grpo/Cart", "--seeds", "7,8", "--steps", "600000", "--out", tmp_path / "out"
    submit = "sbatch", "--parsable", "--array=0-1", f"--output={tmp_path}/slurm-%a.out"
    job = slurm(*submit, "benchmark.sh", *options, cwd=ROOT)
    first, second = (Path(f"out/grpo/CartPole-v1-600000-steps/seed-{seed}") for seed in (7, 8))

    wait_until(lambda: has_rows(first))
    slurm("scontrol", "requeue", f"{job}_0")
    wait_until(lambda: slurm("squeue", "-h", "-j", f"{job}_0", "-o", "%T") == "PENDING")
    before = [row for row in rows(first) if row["global_step"] <= checkpoint(first)["global_step"]]
    assert 0 < checkpoint(first)["global_step"] == before[-1]["global_step"] < 600_000
    # Slurm would wait two minutes. Some wait is needed: it kills a job that restarts in the second it was stopped.
    slurm("scontrol", "update", f"JobId={job}_0", "StartTime=now+3")

    wait_until(lambda: not slurm("squeue", "-h"), seconds=400)
    logs = "\n".join(path.read_text() for path in Path().rglob("*") if path.suffix in (".log", ".out"))
    assert slurm("squeue", "-h", "--states=all", "-o", "%T").split() == ["COMPLETED"] * 2, logs
    assert rows(first)[: len(before)] == before  # timings too, so these rows were not written again
    for task, (folder, seed) in enumerate([(first, 7), (second, 8)]):
        assert json.loads((folder / "config.json").read_text())["seed"] == seed
        assert json.loads((folder / "summary.json").read_text())["global_step"] >= 600_000
        assert Path(f"slurm-{task}.out").read_text().count("running:") == (2 if task == 0 else 1)
