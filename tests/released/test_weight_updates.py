"""A trainer and a sampler are upgraded separately, so each side still works with the other side of rlcore 0.2.0."""

import pytest
import torch

import rlcore
from tests.checks import Checks
from tests.released import interface, wire
from tests.released.samples import read_json

RECORDED, RESULTS = read_json("0.2.0", "weight-updates"), read_json("0.2.0", "results")
checks = Checks()


@checks.add
def send_weights_puts_the_same_bytes_on_the_wire(_):
    seen = wire.record_updates()
    for part, wanted in RECORDED.items():
        assert seen[part] == wanted, f"{part}: {seen[part]!s:.500} is not {wanted!s:.500}"


@checks.add
def receive_weights_understands_the_stored_bytes(_):
    def send(member):
        for _, options in wire.UPDATES:
            member.send_update(RECORDED[f"version {options['version']}"])
        return [entry for entry in member.seen if entry[0] != "broadcast"]

    def receive(group):
        interface.assert_has_members(group, RESULTS["weight_group"])
        assert (group.rank, group.size, group.device) == (1, 2, torch.device("cpu"))
        for dtype, options in wire.UPDATES:
            stacked = options.get("stack_experts", False)
            wanted = dict(rlcore.export_weights(wire.load_model(dtype), stack_experts=stacked))
            update = rlcore.receive_weights(group)
            interface.assert_has_members(update, RESULTS["receive_weights"])
            assert update.version == options["version"]
            assert update.shapes == {name: tuple(tensor.shape) for name, tensor in wanted.items()}
            torch.testing.assert_close(dict(update), wanted, rtol=0, atol=0)

    _, seen = wire.meet(1, receive, send)
    joining = [["store", "settings/1", "size=2 and device=cpu"], ["store", "taken/1", "1"]]
    assert seen == joining + 3 * [["allreduce", [0, 0]]], seen


@checks.add
def a_receiver_that_stops_early_raises_its_flag(_):
    def send(member):
        member.send_update(RECORDED["version 3"])
        return member.seen[-1]

    assert wire.meet(1, lambda group: rlcore.receive_weights(group).close(), send)[1] == ["allreduce", [0, 1]]


@checks.add
def the_sender_raises_at_a_receivers_flag(_):
    def send(group):
        with pytest.raises(RuntimeError, match=r"member 1 .* refused"):
            rlcore.send_weights(wire.load_model(torch.float32), group, version=0)

    wire.meet(0, send, lambda member: member.receive_update(stopped=True))


@pytest.fixture(scope="module")
def outcomes():
    return checks.run(1, rlcore.init_distributed)


@pytest.mark.parametrize("check", checks)
def test_with_a_bare_member(outcomes, check):
    outcomes.assert_passed(check)
