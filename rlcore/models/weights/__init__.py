"""A live model's weights under Hugging Face names: listing, exporting and loading them."""

from ._export import Planned, assemble, export_weights, exportable_pieces, plan_buckets
from ._load import load_weights
from ._naming import EMBEDDING, LM_HEAD, global_expert, local_pieces
