import dataclasses
import enum
import fractions
import io

import numpy as np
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


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Scored(rlcore.Rollout):
    reward: float
    info: object = None


class Reason(str, enum.Enum):  # noqa: UP042
    STOP = "stop"


def scored(info):
    return Scored(0, [1], [2], torch.zeros(1), [0], "stop", np.float64(0.5), info)


def saved_and_loaded(rollout, edit=lambda state: None):
    buffer, file = rlcore.ReplayBuffer(), io.BytesIO()
    buffer.add([rollout])
    torch.save(buffer.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()))
    edit(state["groups"][0][0])
    buffer.load_state_dict(state)
    ((loaded,),) = buffer.take(1, version=0)
    return loaded


def test_a_subclass_loads_as_itself():
    info = {"tags": {"a"}, np.int64(3): (np.bool_(True), b"x", None), "turns": [{"text": np.str_("hi")}]}
    loaded = saved_and_loaded(scored(info))
    assert (type(loaded), loaded.reward, loaded.info) == (Scored, 0.5, info)


def test_a_subclass_that_is_no_longer_defined_keeps_its_fields():
    loaded = saved_and_loaded(scored(1), lambda state: state.update({"__class__": ["gone", "Gone"]}))
    assert (type(loaded), loaded.reward, loaded.info) == (rlcore.Rollout, 0.5, 1)


def test_numpy_values_tensors_and_enums_load():
    logprobs = 2 * torch.ones(2, requires_grad=True)
    versions = [np.int32(0), torch.tensor(0)]
    rollout = rlcore.Rollout(np.int64(7), np.array([1, 2], np.int16), torch.arange(2), logprobs, versions, Reason.STOP)
    loaded = saved_and_loaded(rollout)
    assert (loaded.request_id, loaded.versions, loaded.finish_reason) == (7, [0, 0], "stop")
    np.testing.assert_array_equal(loaded.prompt_ids, rollout.prompt_ids, strict=True)
    assert (loaded.token_ids.tolist(), loaded.logprobs.tolist()) == ([0, 1], [2, 2])


@pytest.mark.parametrize("array", [np.zeros((0, 2)), np.array(2.5), np.eye(2, 3).T, np.array(["a", "bc"])])
def test_an_array_loads_with_its_shape_and_dtype(array):
    np.testing.assert_array_equal(saved_and_loaded(scored(array)).info, array, strict=True)


def test_a_field_that_would_not_load_warns_when_added_and_is_not_saved():
    buffer, rollout = rlcore.ReplayBuffer(), scored([fractions.Fraction(1, 3)])
    with pytest.warns(UserWarning, match="cannot be saved: Scored.info holds a Fraction"):
        buffer.add([rollout])
    with pytest.raises(TypeError, match=r"Scored\.info holds a Fraction"):
        buffer.state_dict()
    assert buffer.take(1, version=0) == [[rollout]]


def test_a_failed_load_changes_nothing(buffer):
    state = buffer.state_dict() | {"evicted": 9}
    del state["groups"][1][0]["versions"]
    with pytest.raises(ValueError, match="lacks 'versions'"):
        buffer.load_state_dict(state)
    assert (len(buffer), buffer.evicted) == (4, 0)


def test_state_of_an_unknown_format_is_refused(buffer):
    with pytest.raises(ValueError, match="format 1, not 2"):
        buffer.load_state_dict(buffer.state_dict() | {"format": 2})


def test_an_engine_that_cannot_share_devices_is_told_so():
    class Remote:
        generate = submit = step = drain = print

    with pytest.raises(TypeError, match="Remote cannot share devices with training"):
        rlcore.check_colocated(Remote())
