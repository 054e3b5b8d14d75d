"""The training program in every image. tests/cluster/test_restarts.py kills it on real clusters."""

import re
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist
from torch.utils.data import TensorDataset

from gpu_selftest.cli import main
from gpu_selftest.reference.model import make_sequences
from gpu_selftest.reference.train import batches_after

OPTIONS = ("--cpu", "--steps=6", "--save-every=2", "--log-every=1", "--evaluate-every=3")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def train(capsys, tmp_path):
    def run(*options):
        try:
            assert main(["example", *OPTIONS, f"--checkpoints={tmp_path}/saved", *options]) == 0
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("has_numpy", [True, False])
def test_a_run_that_died_while_saving_resumes_from_the_checkpoint_before(train, tmp_path, monkeypatch, has_numpy):
    if not has_numpy:
        monkeypatch.setitem(sys.modules, "numpy", None)
    whole = train()
    assert sorted(path.name for path in tmp_path.glob("saved/*")) == ["step-4", "step-6"]
    assert (tmp_path / "saved/step-6/rank-0.pt").exists() != has_numpy
    for file in tmp_path.glob("saved/step-6/*"):
        file.write_bytes(b"cut")
    (tmp_path / "saved/step-6/complete.json").unlink()
    start, *resumed = train()
    assert start.startswith("resuming after step 4")
    assert resumed == whole[whole.index("step 4: saved") + 1 :]
    assert train()[1:] == whole[-1:]


def test_shard_files_of_another_number_of_ranks_are_refused(train, tmp_path):
    (tmp_path / "saved/step-2").mkdir(parents=True)
    (tmp_path / "saved/step-2/complete.json").write_text('{"ranks": 8, "distributed": false}')
    with pytest.raises(SystemExit, match="only 8 ranks can load it"):
        train()


def test_a_resumed_run_gets_the_batches_that_were_next_even_across_epochs():
    dataset = TensorDataset(make_sequences(6, seed=0))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        whole, resumed = batches_after(0, dataset, 2), batches_after(4, dataset, 2)
        batches = [next(whole).tolist() for _ in range(9)]
        assert [next(resumed).tolist() for _ in range(5)] == batches[4:]
    finally:
        dist.destroy_process_group()
    assert batches[:3] != batches[3:6]


def test_it_does_not_fall_back_to_the_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(SystemExit, match="finds no GPU"):
        main(["example"])


@pytest.mark.stack
def test_a_copy_trains_without_the_self_test_and_is_never_overwritten(selftest_zipapp, tool, tmp_path):
    copy = (sys.executable, selftest_zipapp, "example", "--copy-to", tmp_path / "mine")
    tool(*copy)
    printed = tool(sys.executable, tmp_path / "mine/train.py", *OPTIONS, cwd=tmp_path, env={"PYTHONPATH": ""})
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)]
    assert len(losses) == 6 and losses[-1] < 0.75 * losses[0]

    shutil.rmtree(tmp_path / "mine")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/train.py").write_text("edited")
    again = subprocess.run(copy, capture_output=True, text=True)
    assert again.returncode == 2 and "train.py: it exists already" in again.stderr
    assert [file.read_text() for file in tmp_path.glob("mine/*")] == ["edited"]
