"""Token math over a sharded vocabulary."""

from ._api import linear_kl, linear_logprobs, linear_topk, token_logprobs, token_topk
from ._gemm import few_rows_linear as few_rows_linear
from ._kernels import default_backend
from ._norm import few_rows_rms_norm as few_rows_rms_norm
from ._sample import sample_tokens as sample_tokens
from ._types import Sampling, TokenScores, TopK, VocabShard

# `few_rows_*` and `sample_tokens` serve rlcore's other packages and are not public.
__all__ = [
    "Sampling",
    "TokenScores",
    "TopK",
    "VocabShard",
    "default_backend",
    "linear_kl",
    "linear_logprobs",
    "linear_topk",
    "token_logprobs",
    "token_topk",
]
