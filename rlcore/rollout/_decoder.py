"""One decoding pass of the training model: tokens in, the next tokens out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._attention import without_cudnn
from .._distributed import group_rank, group_size
from .._megatron import LastStageOutput, ModelView, few_rows_products, plain_linears, replace_attention, run_chunk
from ..ops import Sampling, few_rows_linear, sample_tokens
from ._kv_cache import KVCache, Pass, Prefill


class LastToken(NamedTuple):
    """Of a running sequence."""

    token: int
    position: int


class NotFiniteError(RuntimeError):
    """Arises on every rank of a replica at once, after the pass's last collective."""


class Decoder:
    """Runs all sequences as one flat row, with attention and rotary positions swapped out during the pass.

    Nothing else in the model knows about context parallelism, so its ranks simply repeat each other.
    """

    def __init__(self, view: ModelView, sampling: Sampling | None) -> None:
        self._view, self._sampling = view, sampling
        self._linears = plain_linears(view)
        self.cache = KVCache()

    def advance(
        self, running: Sequence[LastToken], prefills: Sequence[Prefill], uniforms: list[float] | None
    ) -> tuple[list[int], list[float]]:
        """Returns a token and its logprob for each slot: the running ones, then the prefills' samples."""
        view, device = self._view, self._view.device

        # 1. Lay out the running sequences' last tokens, then the prefills.
        ids = [last.token for last in running]
        positions = [last.position for last in running]
        step = Pass(positions, prefills, device)
        sampled_at = list(range(len(running)))
        for prefill in prefills:
            ids += prefill.tokens
            positions += range(len(prefill.tokens))
            sampled_at += [len(ids) - 1] * prefill.samples
        padding = [0] * (-len(ids) % view.sequence_shards if ids else view.sequence_shards)
        flat_ids, flat_positions = torch.tensor([[ids + padding], [positions + padding]], device=device)

        # 2. Run the stages, one after another.
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            return self.cache.attend(layer, step, view.config.softmax_scale, query, key, value)

        with (
            few_rows_products(self._linears),
            replace_attention(view, attend, flat_positions[0], step.longest),
            without_cudnn(device),
        ):
            output = self._run_stages(flat_ids, flat_positions)
        if not sampled_at:
            return [], []

        # 3. The last stage draws, and tells the others.
        drawn = torch.empty(2, len(sampled_at), dtype=torch.float64, device=device)
        tokens, logprobs = drawn
        if isinstance(output, LastStageOutput):
            draws = None if uniforms is None else torch.tensor(uniforms, dtype=torch.float64, device=device)
            logits = _logits_at(output, torch.tensor(sampled_at, device=device))
            tokens[:], logprobs[:] = sample_tokens(logits, draws, output.shard, self._sampling)
        for group in (view.pp, view.cp):  # over CP too, so that rounding can never split its ranks
            if group_size(group) > 1:
                dist.broadcast(drawn, dist.get_global_rank(group, group_size(group) - 1), group)
        if drawn.isnan().any():  # the host waits here, once per pass, since it decides which sequences go on
            raise NotFiniteError
        return tokens.long().tolist(), logprobs.tolist()

    def _run_stages(self, ids: Tensor, positions: Tensor) -> Tensor | LastStageOutput:
        view, dtype = self._view, self._view.config.pipeline_dtype

        def neighbour(offset: int) -> int:
            return dist.get_global_rank(view.pp, (group_rank(view.pp) + offset) % group_size(view.pp))

        for chunk, core in zip(view.chunks, view.cores):
            if not core.pre_process:
                shape = (ids.shape[1] // view.sequence_shards, 1, view.config.hidden_size)
                hidden = torch.empty(shape, dtype=dtype, device=view.device)
                dist.recv(hidden, neighbour(-1), view.pp)
                core.set_input_tensor(hidden)
            output = run_chunk(view, chunk, {"input_ids": ids, "position_ids": positions}, fused_head=True)
            if isinstance(output, Tensor):
                dist.send(output.to(dtype).contiguous(), neighbour(1), view.pp)
        return output


def _logits_at(output: LastStageOutput, positions: Tensor) -> Tensor:
    """[len(positions), V/tp]."""
    head = output.head
    if isinstance(head, Tensor):
        return head[0, positions]
    return few_rows_linear(head.hidden[0, positions], head.weight, head.layer.bias)
