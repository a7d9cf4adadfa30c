"""rlcore's attention as the `core_attention` of Megatron's layers, and the way by which a pass's
runs reach it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._attention import Runs, attend, separate_segments
from ..._distributed import Group, gather_sequences, group_rank, group_size, zigzag_positions
from ..._override import override
from ..._recurrence import Exits
from .._versions import patch
from .._view import ModelView


class CausalAttention(nn.Module):
    """Takes padded rows, Megatron's packs and `runs_params`.

    Under context parallelism, keys and values are gathered, and each rank attends for its own
    tokens.
    """

    def __init__(
        self,
        config: Any,
        *,
        layer_number: int = 1,
        softmax_scale: float | None = None,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        check_attention_settings(config)
        self.config, self._scale, self._cp_group = config, softmax_scale, pg_collection.cp
        self._window = window_of(config, layer_number)
        if config.softmax_type == "vanilla":
            return
        self._tp_group = pg_collection.tp
        zeros = torch.zeros(
            config.num_attention_heads // group_size(self._tp_group), dtype=config.params_dtype
        )
        if config.softmax_type == "learnable":
            self.softmax_offset = nn.Parameter(zeros)
            vars(self.softmax_offset).update(
                tensor_model_parallel=True, partition_dim=0, partition_stride=1
            )
        else:
            self.register_buffer("softmax_offset", zeros, persistent=False)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        from megatron.core.transformer import utils

        if not (state := self.state_dict(keep_vars=True)):
            return {}
        groups = {
            "tp_group": self._tp_group,
            "dp_cp_group": utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        }
        return utils.make_sharded_tensors_for_checkpoint(
            state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *,
        packed_seq_params: Any = None,
        **options: Any,
    ) -> Tensor:
        """[s, b, heads, d] to [s, b, heads * d]. Megatron's packs have no b."""
        if attention_mask is not None or options.get("attention_bias") is not None:
            raise ValueError(
                "rlcore's attention is causal, and takes no attention_mask or attention_bias"
            )
        runs = read_runs(len(query), packed_seq_params, self._cp_group, query.device)
        if query.ndim == 3:
            query, key, value = query[:, None], key[:, None], value[:, None]
        key, value = gather_sequences(
            [key, value], runs.cp_places, self._cp_group, dim=0, sum_grads=True
        )
        if joiner := getattr(packed_seq_params, "joiner", None):
            key, value = joiner.join((self, "key"), key), joiner.join((self, "value"), value)
        dropout = self.config.attention_dropout if self.training else 0.0
        with _dropout_generator() if dropout else contextlib.nullcontext():
            return attend(
                query,
                key,
                value,
                runs,
                scale=self._scale,
                dropout=dropout,
                window=self._window,
                sinks=sinks_of(self),
            ).flatten(2)


def read_runs(length: int, params: Any, cp_group: Group, device: torch.device) -> Runs:
    """From a layer's `packed_seq_params`, if this rank has `length` tokens of each row."""
    size, rank = group_size(cp_group), group_rank(cp_group)
    if hasattr(params, "runs"):
        return params.runs
    if getattr(params, "qkv_format", None) != "thd":
        mode = torch.is_inference_mode_enabled()
        return _runs_of_one_sequence(length * size, size, rank, device, mode)
    # The runs are kept on `params`, so that only the first layer waits for the device.
    cu_seqlens = (
        params.cu_seqlens_q if params.cu_seqlens_q_padded is None else params.cu_seqlens_q_padded
    )
    if getattr(params, "rlcore_cu_seqlens", None) is not cu_seqlens:
        params.rlcore_cu_seqlens = cu_seqlens
        params.rlcore_runs = _separate_runs(cu_seqlens.diff().tolist(), size, rank, device)
    return params.rlcore_runs


def sinks_of(core_attention: Any) -> Tensor | None:
    """Megatron's attention, Transformer Engine's and rlcore's all have them under this name."""
    return getattr(core_attention, "softmax_offset", None)


def _separate_runs(lengths: list[int], cp_size: int, cp_rank: int, device: torch.device) -> Runs:
    return Runs(separate_segments(lengths), zigzag_positions(lengths, cp_size), cp_rank, device)


@functools.lru_cache(maxsize=1)  # for the layers of one pass
def _runs_of_one_sequence(
    length: int, cp_size: int, cp_rank: int, device: torch.device, _inference_mode: bool
) -> Runs:
    """The mode is part of the key, since autograd refuses the tensors of inference mode."""
    return _separate_runs([length], cp_size, cp_rank, device)


def _dropout_generator() -> contextlib.AbstractContextManager[Any]:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    return get_cuda_rng_tracker().fork()


@patch
def runs_params(runs: Runs, longest: int, plain: Any, joiner: Any, exits: Exits) -> Any:
    """Megatron hands `packed_seq_params` to the attention, also through recomputation, so it can
    carry the runs.

    As "sbhd", the pack counts as one sequence, and is spared a RoPE that loops over sequences and
    waits for the device in every layer. All positions are below `longest`. `plain` is Megatron's
    description of the pack, if it is no tree; hooks can still read its `cu_seqlens`.
    A `joiner` leads to the carried keys and values, and to the recurrent states at the `exits`.
    """
    from megatron.core.packed_seq_params import PackedSeqParams

    plain = plain or PackedSeqParams()
    params = dataclasses.replace(
        plain, qkv_format="sbhd", max_seqlen_q=longest, max_seqlen_kv=longest
    )
    params.runs, params.joiner, params.exits = runs, joiner, exits
    return params


@patch
@contextlib.contextmanager
def take_over_attention(view: ModelView) -> Iterator[None]:
    """Neither Megatron's attention nor Transformer Engine's can let runs share keys.

    This lasts through backward. A pass without `runs_params` still gets the model's own attention.
    """
    with contextlib.ExitStack() as stack:
        for layer in view.attention_layers():
            foreign = layer.self_attention.core_attention
            if not isinstance(foreign, CausalAttention):
                config, number = foreign.config, layer.layer_number
                own = CausalAttention(
                    config,
                    layer_number=number,
                    softmax_scale=config.softmax_scale,
                    pg_collection=view.groups,
                )
                if sinks_of(own) is not None:
                    own.softmax_offset = foreign.softmax_offset
                forward = functools.partial(_attend, own.train(foreign.training), foreign.forward)
                stack.enter_context(override(foreign, forward=forward))
        yield


def _attend(
    own: CausalAttention, foreign: Callable[..., Tensor], *args: Any, **options: Any
) -> Tensor:
    has_runs = hasattr(options.get("packed_seq_params"), "runs")
    return (own.forward if has_runs else foreign)(*args, **options)


def forward_code(module: nn.Module) -> list[Callable[..., Any]]:
    """All that a call of the module runs."""
    return [*module._forward_pre_hooks.values(), module.forward, *module._forward_hooks.values()]


def is_self_attention(attention: Any) -> bool:
    """Whether it is Megatron's ordinary attention layer, whose `core_attention` rlcore knows how to
    stand in for.
    """
    return any(kind.__name__ == "SelfAttention" for kind in type(attention).__mro__)


def check_attention_settings(config: Any) -> None:
    """For code that computes attention itself: causal, with a sliding window and sinks at most."""
    for name in (
        "multi_latent_attention",
        "experimental_attention_variant",
        "attn_logit_softcapping",
    ):
        if getattr(config, name, None):
            raise ValueError(f"rlcore's attention does not support {name}")
    if config.window_size and config.window_size[1] != 0:
        raise ValueError(
            f"rlcore's attention does not support window_size={config.window_size}, "
            "which looks ahead"
        )


def window_of(config: Any, layer_number: int) -> int | None:
    """How many keys a query of this layer sees, its own included, if not all."""
    if not config.window_size or config.window_size[0] < 0:
        return None
    from megatron.core.transformer.utils import is_layer_window_attention

    slides = is_layer_window_attention(
        config.window_size, config.window_attn_skip_freq, layer_number
    )
    return config.window_size[0] + 1 if slides else None
