"""The primitives in Triton."""

import triton

from ._divergence import accumulate_divergence as accumulate_divergence
from ._divergence import write_divergence_gradient as write_divergence_gradient
from ._rows import finish_softmax as finish_softmax
from ._rows import logits_gradient as logits_gradient
from ._rows import truncate_candidates as truncate_candidates
from ._sparse import add_sparse_product as add_sparse_product
from ._sparse import sampled_product as sampled_product
from ._tiles import accumulate_histogram as accumulate_histogram
from ._tiles import accumulate_kept as accumulate_kept
from ._tiles import accumulate_scan as accumulate_scan
from ._tiles import draw_columns as draw_columns
from ._tiles import write_gradient as write_gradient

NAME = "triton"
DEVICE_TYPES = ("cuda", "cpu") if triton.knobs.runtime.interpret else ("cuda",)
