"""Groups, collectives, errors that all ranks raise, and the context-parallel layout. Private to rlcore."""

from ._agreement import Settings, check_equal, find_difference
from ._collectives import Group, all_gather, all_reduce_sum, as_bytes, group_rank, group_size, own_device, wire_device
from ._context import gather_sequences, ragged_zigzag_positions, zigzag_positions
from ._errors import gather_objects, gather_or_raise, own_rank, run_or_raise, same_on_all_ranks
from ._groups import differ_from_megatrons, megatron_group, or_pipeline, or_world
