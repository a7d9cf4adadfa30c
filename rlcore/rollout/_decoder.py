"""One decoding pass of the training model: tokens in, the next tokens out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._collectives import group_rank, group_size
from .._override import override
from ..batching import Microbatch
from ..ops import Sampling
from ..ops._gemm import few_rows_linear
from ..ops._sample import sample_tokens
from ..train._forward import run_chunk
from ..train._model import ModelView
from ..train._output import ModelOutput
from ..train._settings import check_experts_take_ragged_input, check_plain_attention
from ._kv_cache import KVCache, Pass, Prefill
from ._rotation import Rotation


def check_decodable(view: ModelView) -> None:
    config = view.config
    check_plain_attention(config)
    check_experts_take_ragged_input(view)
    for name in ("mtp_num_layers", "fp8", "fp4", "moe_expert_capacity_factor", "apply_query_key_layer_scaling"):
        if getattr(config, name, None):
            raise ValueError(f"generation does not support {name}")
    if view.is_last_stage and view.has_value_head:
        raise ValueError("a model with a value head cannot generate")
    for core in view.cores:
        if getattr(core, "position_embedding_type", None) not in ("rope", "learned_absolute", "none"):
            raise ValueError(f"generation does not support position_embedding_type={core.position_embedding_type!r}")
        for layer in core.decoder.layers:
            attention = getattr(layer, "self_attention", layer)
            if not any(kind.__name__ == "SelfAttention" for kind in type(attention).__mro__):
                raise ValueError(f"generation does not support the attention layer {type(attention).__name__}")


class Decoder:
    """Runs all sequences as one flat row, with attention and rotary positions swapped out during the pass.

    Nothing else in the model knows about context parallelism, so its ranks simply repeat each other.
    """

    def __init__(self, view: ModelView, sampling: Sampling | None) -> None:
        self._view, self._sampling = view, sampling
        self.cache = KVCache()
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

        # Without autograd or sequence parallelism, all that `_forward_impl` of these does is one product.
        linears = (layer for layer in view.modules() if type(layer) in (ColumnParallelLinear, RowParallelLinear))
        self._linears = [] if view.config.sequence_parallel else list(linears)

    def advance(
        self, running: Sequence[Sequence[int]], prefills: Sequence[Prefill], uniforms: list[float] | None
    ) -> tuple[list[int], list[float]]:
        """`running` holds each running slot's last token and its position. Returns a token and logprob per slot."""
        view, device = self._view, self._view.device
        ids, positions = [token for token, _ in running], [position for _, position in running]
        step, last = Pass(positions, prefills, device), list(range(len(running)))
        for prefill in prefills:
            ids += prefill.tokens
            positions += range(len(prefill.tokens))
            last += [len(ids) - 1] * prefill.samples
        spare = [0] * (-len(ids) % view.sequence_shards if ids else view.sequence_shards)
        flat_ids, flat_positions = torch.tensor([[ids + spare], [positions + spare]], device=device)
        with self._decoding_layers(step, flat_positions[0]):
            output = self._run_stages(Microbatch(flat_ids, flat_ids, None, flat_positions))
        if not last:
            return [], []

        drawn = torch.empty(2, len(last), dtype=torch.float64, device=device)
        if isinstance(output, ModelOutput):
            draws = None if uniforms is None else torch.tensor(uniforms, dtype=torch.float64, device=device)
            logits = output._logits_at(torch.tensor(last, device=device))
            drawn[0], drawn[1] = sample_tokens(logits, draws, output.shard, self._sampling)
        for group in (view.pp, view.cp):  # over CP too, so that rounding can never split its ranks
            if group_size(group) > 1:
                dist.broadcast(drawn, dist.get_global_rank(group, group_size(group) - 1), group)
        if drawn.isnan().any():  # the host waits here, once per pass, since it decides which sequences go on
            raise RuntimeError("the model's logits are not finite, so there is nothing to sample from")
        return drawn[0].long().tolist(), drawn[1].tolist()

    def _run_stages(self, microbatch: Microbatch) -> Tensor | ModelOutput:
        view = self._view

        def neighbour(offset: int) -> int:
            return dist.get_global_rank(view.pp, (group_rank(view.pp) + offset) % group_size(view.pp))

        for chunk, core in zip(view.chunks, view.cores):
            if not core.pre_process:
                shape = (microbatch.input_ids.shape[1] // view.sequence_shards, 1, view.config.hidden_size)
                hidden = torch.empty(shape, dtype=view.config.pipeline_dtype, device=view.device)
                dist.recv(hidden, neighbour(-1), view.pp)
                core.set_input_tensor(hidden)
            output = run_chunk(view, chunk, microbatch, True, {})
            if isinstance(output, Tensor):
                dist.send(output.to(view.config.pipeline_dtype).contiguous(), neighbour(1), view.pp)
        return output

    @contextlib.contextmanager
    def _decoding_layers(self, step: Pass, positions: Tensor) -> Iterator[None]:
        config = self._view.config

        def attend(layer: int, rotate: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
            if rotate is not None:
                query, key = rotate(query), rotate(key)
            return self.cache.attend(layer, step, config.softmax_scale, query, key, value)

        with contextlib.ExitStack() as stack:
            for linear in self._linears:
                stack.enter_context(override(linear, _forward_impl=few_rows_linear))
            for core in self._view.cores:
                rotation = None
                if core.position_embedding_type == "rope":
                    angles = core.rotary_pos_emb.get_emb(max(1, step.longest))[positions]
                    rotation = Rotation(angles, config.rotary_interleaved, config.params_dtype)
                    stack.enter_context(override(core.rotary_pos_emb, forward=lambda *_, **__: None))
                for layer in core.decoder.layers:
                    skips = config.no_rope_freq and config.no_rope_freq[layer.layer_number - 1]
                    forward = functools.partial(attend, layer.layer_number, None if skips else rotation)
                    stack.enter_context(override(layer.self_attention.core_attention, forward=forward))
            yield
