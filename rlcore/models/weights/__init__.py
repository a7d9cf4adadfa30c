"""A live model's weights under Hugging Face names: listing, exporting and loading them."""

from ._export import assemble, export_weights
from ._listing import transpose_stacks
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
from ._prefixes import inverted, is_beside_text_model, prefixes_in_memory, replace_prefix
