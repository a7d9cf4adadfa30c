"""Two jobs that save to one folder, and jobs that are killed while they save."""

import os
import random
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import rlcore
from rlcore._files import _hidden
from tests.checks import Checks
from tests.functional.checkpoint.recipes import Run
from tests.functional.training import load_alone
from tests.functional.weights import stored_in
from tests.ranks import run_ranks

CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
checks = Checks()


def start(folder, scratch, rounds):
    """Each rank is a job, whose weights all have its number. It stalls at random before it touches a folder."""
    rlcore.init_distributed()
    model, rank = load_alone(folder), dist.get_rank()
    for parameter in model.parameters():
        parameter.data.fill_(rank)
    job = SimpleNamespace(model=model, folder=folder, scratch=scratch, rounds=rounds, rank=rank)
    delays = random.Random(rank)

    def stall(event, _):
        if event in ("os.rename", "os.listdir", "os.scandir") and delays.random() < 0.3:
            time.sleep(delays.random() * 0.01)

    sys.addaudithook(stall)
    return job


def values(tensors):
    return {value for tensor in tensors for value in tensor.unique().tolist()}


def rounds(job, name):
    for number in range(job.rounds):
        dist.barrier()
        yield job.scratch / name / str(number)


@checks.each(["same", "again", "next"])
def two_saves_leave_a_whole_checkpoint(job, kind):
    """With "again", each saves the same step twice, so that names are freed and taken while the other prunes."""
    reader = load_alone(job.folder)
    for folder in rounds(job, kind):
        if job.rank == 0:
            rlcore.save_checkpoint(folder, 0, job.model, state=0)
        dist.barrier()
        step = 1 + job.rank * (kind == "next")
        try:
            for _ in range(1 + (kind == "again")):
                rlcore.save_checkpoint(folder, step, job.model, state=job.rank)
        except (OSError, ValueError):
            assert (kind, step) == ("next", 1), "only a save that a later step has overtaken may fail"
        dist.barrier()
        saved = rlcore.load_checkpoint(folder, reader)
        assert saved.step == 1 + (kind == "next")
        assert values(reader.parameters()) == {saved.state}
        assert not list(folder.glob(".*")) and not (folder / "step-000000").exists()


@checks.add
def two_saves_of_a_model_do_not_mix(job):
    for folder in rounds(job, "model"):
        rlcore.save_pretrained(job.model, folder, max_shard_bytes=40_000)
        dist.barrier()
        assert values(stored_in(folder).values()) in ({0}, {1})
        assert not [path for path in folder.iterdir() if path.is_dir()]


@checks.add
def two_saves_of_an_adapter_do_not_mix(job):
    model = load_alone(job.folder)
    rlcore.add_lora(model, rank=1 + job.rank, alpha=1)
    for folder in rounds(job, "adapter"):
        rlcore.save_adapter(model, folder)
        dist.barrier()
        rlcore.load_adapter(load_alone(job.folder), folder)  # refuses weights of another rank than the config's
        assert load_file(folder / "adapter_model.safetensors") and len(list(folder.iterdir())) == 2


@checks.add
def a_leftover_goes_once_its_writer_is_known_to_be_gone(job):
    folder = job.scratch / f"leftovers{job.rank}"
    folder.mkdir()

    def leftover(host, process, age=0):
        path = folder / f".step-000009.rlcore-{host}-{process}-{age:08x}.partial"
        path.mkdir()
        os.utime(path, (time.time() - age,) * 2)
        return path

    no_process, elsewhere = 99_999_999, "0" * 16
    stay = [leftover(_hidden._this_host(), os.getppid()), leftover(elsewhere, no_process, age=60)]
    leftover(_hidden._this_host(), no_process), leftover(elsewhere, no_process, age=3600)
    for name, file in ((".step-000008.partial", "tensors-0.bin"), (".step-000007.partial", "notes.txt")):
        (folder / name).mkdir()  # as release 0.2.0 named them
        (folder / name / file).touch()
    rlcore.save_checkpoint(folder, 1, job.model)
    assert set(folder.glob(".*")) == {*stay, folder / ".step-000007.partial"}
    rlcore.save_checkpoint(folder, 10, job.model)
    assert list(folder.glob(".*")) == [folder / ".step-000007.partial"]


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    return checks.run(2, start, tiny(), tmp_path_factory.mktemp("writers"), 6)


@pytest.mark.parametrize("check", checks)
def test_two_writers(outcomes, check):
    outcomes.assert_passed(check)


@pytest.mark.slow
def test_two_writers_for_100_rounds(tiny, tmp_path):
    found = checks.run(2, start, tiny(), tmp_path, 100, timeout=280)
    assert found == dict.fromkeys(checks)


def save_until_killed(model_folder, folder, victim, operations):
    """Resumes, takes a step and saves it. One rank dies before its next file operation, once it has done so many."""
    rlcore.init_distributed(tp=2)
    run = Run(model_folder)
    saved = run.load(folder)
    if saved is not None:
        assert saved.state.equal(run.tensors()["0.decoder.final_layernorm.weight"])
    run.step()
    left = iter(range(operations))

    def die(event, details):
        writes = event in CHANGES or (event == "open" and details[1] == "w")
        if writes and dist.get_rank() == victim and next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die)
    run.save(folder, 1, state=run.tensors()["0.decoder.final_layernorm.weight"])
    left = iter(int, 1)
    return saved is not None


@pytest.mark.slow
def test_a_kill_on_either_rank_leaves_a_checkpoint_and_blocks_nobody(tiny, tmp_path):
    run_ranks(2, save_until_killed, tiny(), tmp_path, None, 0)
    for victim, operations in [(1, 0), (1, 2), *((0, count) for count in (1, 4, 7, 8, 9, 10, 12, 16))]:
        with pytest.raises(AssertionError) as ended:
            run_ranks(2, save_until_killed, tiny(), tmp_path, victim, operations)
        assert "-9" in str(ended.value) or "Connection" in str(ended.value)
        assert rlcore.load_checkpoint(tmp_path, None).step == 1
    assert run_ranks(2, save_until_killed, tiny(), tmp_path, None, 0) == [True, True]
    assert [path.name for path in tmp_path.iterdir()] == ["step-000001"]
    assert not list(Path(tmp_path, "step-000001").glob(".*"))
    assert torch.is_tensor(rlcore.load_checkpoint(tmp_path, None).states[0])
