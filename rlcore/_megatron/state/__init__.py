"""What saving, loading and offloading need to know of Megatron's state."""

from .._shards import Shard, shards_of_range, weight_shards
from ._offloaded import refuse_while_offloaded
from ._optimizer import (
    OptimizerPart,
    adam_steps,
    check_master_weights,
    optimizer_parts,
    reload_master_weights,
    set_adam_steps,
)
from ._overwriting import overwriting_weights
from ._random import branch_random_states, random_states, set_random_states
from ._stores import MASTER
