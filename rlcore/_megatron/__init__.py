"""All that reaches inside Megatron: patches, private attributes and version differences.

Private to rlcore.

Here are the view of a model, the versions and the CPU mode. The patches are in `step`, `build` and
`state`, each a function marked `@patch` or `@patch_before`, with its reason in its docstring.
Megatron itself is imported by the first call that needs it.
"""

from ._cpu import on_cuda, run_megatron_on_cpu
from ._importing import (
    define_router_gemm,
    ignore_warnings_about_megatron,
    import_megatron,
    quiet_fallbacks,
)
from ._record import Source, record_of
from ._view import ModelView, chunks_of, unwrap, view_or_raise, wrappers
from ._weight_state import first_bytes
