"""The trainer's side of an update: a manifest, the buckets, and then each receiver's word that it
took them all.
"""

from __future__ import annotations

from collections import deque
from typing import Any

from .._checks import check_int, check_type
from .._distributed import collectively, default_bucket_bytes
from .._entry import entry_point
from .._megatron import ModelView, view_or_raise
from ..models.weights import Planned, assemble, plan_buckets
from ._group import InFlight, WeightGroup, bytes_in
from ._manifest import Manifest, encode, send_manifest


@entry_point
def send_weights(
    model: Any,
    group: WeightGroup | None,
    *,
    version: int,
    bucket_bytes: int | None = None,
    stack_experts: bool = False,
) -> None:
    """Sends what `export_weights` yields, and returns once every receiver has taken all of it.

    Every rank of the model calls it: member 0 of the group with that group, and the others with
    None. A failure raises on all of them. `bucket_bytes` is 256 MiB on a GPU and 16 MiB on a CPU by
    default.
    """
    view = view_or_raise(model)

    with collectively(view.all_ranks) as ranks:
        check_int("version", version, 0)
        check_int("bucket_bytes", bucket_bytes, optional=True)
        check_type("group", group, WeightGroup, optional=True)
        if group is not None:
            group.check_open()
            if group.rank != 0:
                raise ValueError(
                    f"only member 0 of a weight group sends, and this is member {group.rank}"
                )
        has_group = ranks.gather(group is not None)

    if (senders := sum(has_group)) != 1:
        raise ValueError(
            f"one rank must pass the weight group and the others None, but {senders} passed a group"
        )
    limit = int(bucket_bytes or default_bucket_bytes(view.device))
    plan = plan_buckets(view, limit, stack_experts, version=int(version))
    manifest = Manifest(int(version), limit, [planned.bucket for planned in plan])
    pending = deque(plan)

    with collectively(view.all_ranks):
        try:
            if group is not None:
                _send(view, group, manifest, pending)
        finally:
            while pending:  # a sender that failed still takes part in the trainer's collectives
                assemble(view, pending.popleft(), may_alias=True)


def _send(view: ModelView, group: WeightGroup, manifest: Manifest, pending: deque[Planned]) -> None:
    text = encode(manifest)
    try:
        send_manifest(group, text)
        queue: deque[InFlight] = deque()
        while pending:
            # The next bucket is packed while earlier ones travel, as far as two buckets' memory
            # allows.
            needed = pending[0].bucket.nbytes * (1.5 if pending[0].is_sharded else 1)
            while queue and bytes_in(queue) + needed > 2 * manifest.bucket_bytes:
                group.wait(queue.popleft().work)
            queue.append(
                group.start_broadcast(
                    assemble(view, pending.popleft(), may_alias=True).to(group.device)
                )
            )
        while queue:
            group.wait(queue.popleft().work)
        stopped = group.members_with(False)
    except BaseException:
        group.close()  # so that the receivers need not wait for the timeout
        raise
    if stopped:
        members = ", ".join(f"member {rank}" for rank in stopped)
        raise RuntimeError(
            f"{members} of the weight group refused version {manifest.version}, or stopped early"
        )
