"""A live model's weights under Hugging Face names: listing, exporting and loading them."""

from ._export import assemble, export_weights
from ._load import load_weights
from ._naming import (
    EMBEDDING,
    LM_HEAD,
    block_parts,
    family_of,
    global_expert,
    local_pieces,
    qkv_rows,
)
from ._planning import Planned, exportable_pieces, plan_buckets, plan_export
