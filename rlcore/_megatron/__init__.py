"""All that reaches inside Megatron: patches, private attributes and version differences.

Private to rlcore.

Here are the view of a model, its shards, the versions and the CPU mode. Most patches are in `step`,
`build` and `state`. Each is a function marked `@patch` or `@patch_before`, with its reason in its
docstring. Megatron itself is imported by the first call that needs it.
"""

from ._cpu import on_cuda, run_megatron_on_cpu
from ._importing import (
    allow_optimizer_config_without_te,
    define_router_gemm,
    ignore_warnings_about_megatron,
    import_megatron,
    quiet_fallbacks,
)
from ._record import Source, record_of
from ._shards import weight_shards
from ._view import ModelView, chunks_of, unwrap, view_or_raise, wrappers
from ._weight_state import first_bytes
