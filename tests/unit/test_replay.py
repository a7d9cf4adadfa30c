import io

import pytest
import torch

import rlcore


def group(name, *versions):
    """One rollout for each list of versions, with `name` as its id."""

    def rollout(each):
        return rlcore.Rollout(name, [1], [2] * len(each), torch.full((len(each),), -10.03), each, "stop")

    return list(map(rollout, versions))


@pytest.fixture
def buffer():
    """At version 2, group 1 is too old, and group 2 is the oldest of the rest."""
    buffer = rlcore.ReplayBuffer(max_age=1)
    buffer.add(group(0, [2], [2]))
    buffer.add(group(1, [2], [0, 2]))
    buffer.add(group(2, [1, 2], [2]))
    buffer.add(group(3, [2], [2]))
    return buffer


def test_a_group_with_one_token_too_old_is_evicted(buffer):
    assert buffer.ready(version=2) == 3
    assert (len(buffer), buffer.evicted) == (3, 1)


def test_asking_for_more_than_are_ready_takes_none(buffer):
    assert buffer.take(4, version=2) == []
    assert (len(buffer), buffer.evicted) == (3, 1)


def test_groups_come_out_whole_and_oldest_first(buffer):
    groups = buffer.take(2, version=2)
    assert [[rollout.request_id for rollout in taken] for taken in groups] == [[2, 2], [0, 0]]


def test_a_version_before_that_of_a_rollout_is_refused(buffer):
    with pytest.raises(ValueError, match="after version 1"):
        buffer.take(1, version=1)


def test_the_state_survives_torch_save(buffer):
    buffer.take(2, version=2)
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    restored = rlcore.ReplayBuffer(max_age=1)
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    ((rollout, _),) = restored.take(1, version=3)
    assert (rollout.request_id, restored.evicted) == (3, 1)
    assert torch.equal(rollout.logprobs, torch.tensor([-10.03]))


def test_state_of_an_unknown_format_is_refused(buffer):
    with pytest.raises(ValueError, match="format 1, not 2"):
        buffer.load_state_dict(buffer.state_dict() | {"format": 2})


def test_an_engine_that_cannot_share_devices_is_told_so():
    class Remote:
        generate = submit = step = drain = print

    with pytest.raises(TypeError, match="Remote cannot share devices with training"):
        rlcore.check_colocated(Remote())
