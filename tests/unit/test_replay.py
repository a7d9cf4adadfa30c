import io

import pytest
import torch

import rlcore


def group(name, *versions):
    return [
        rlcore.Rollout(name, [1], [2] * len(each), torch.full((len(each),), -10.03), each, "stop") for each in versions
    ]


def test_groups_come_out_whole_oldest_first_and_never_too_old():
    buffer = rlcore.ReplayBuffer(max_age=1)
    for entry in (group(0, [2], [2]), group(1, [2], [0, 2]), group(2, [1, 2], [2]), group(3, [2], [2])):
        buffer.add(entry)
    assert buffer.take(4, version=2) == [] and (len(buffer), buffer.evicted) == (3, 1)
    assert [[rollout.request_id for rollout in taken] for taken in buffer.take(2, version=2)] == [[2, 2], [0, 0]]
    with pytest.raises(ValueError, match="after version 1"):
        buffer.take(1, version=1)

    file, restored = io.BytesIO(), rlcore.ReplayBuffer(max_age=1)
    torch.save(buffer.state_dict(), file)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ((rollout, _),) = restored.take(1, version=3)
    assert (rollout.request_id, restored.evicted) == (3, 1) and torch.equal(rollout.logprobs, torch.tensor([-10.03]))
    with pytest.raises(ValueError, match="format 1, not 2"):
        restored.load_state_dict(buffer.state_dict() | {"format": 2})


def test_an_engine_that_cannot_share_devices_is_told_so():
    class Remote:
        generate = submit = step = drain = print

    with pytest.raises(TypeError, match="Remote cannot share devices with training"):
        rlcore.check_colocated(Remote())
