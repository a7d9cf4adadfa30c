"""Groups, collectives, one way to compare ranks, and the context-parallel layout.

Private to rlcore.
"""

from ._agreement import RankPair, Settings, collectively, raise_on_all
from ._buckets import Bucket, Shape, default_bucket_bytes
from ._collectives import (
    all_gather,
    all_reduce_max,
    all_reduce_sum,
    exchange_records,
    gather_objects,
)
from ._context import gather_sequences, ragged_zigzag_positions, zigzag_positions
from ._devices import enter_cpu_mode, in_cpu_mode, own_device, wire_device
from ._groups import (
    Group,
    differ_from_megatrons,
    group_rank,
    group_size,
    megatron_group,
    or_pipeline,
    or_world,
    own_rank,
)
