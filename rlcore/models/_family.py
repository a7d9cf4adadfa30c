"""What rlcore has to know of a model family.

The files in `families/` say how each differs from a plain Llama.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._megatron.build import set_bias


class StoredTensor(NamedTuple):
    """A tensor of a checkpoint's layer. Names leave out `model.layers.N.`.

    An expert's `name` has {} for its number, and `stack` names the tensor in which transformers
    holds all experts. Without {}, `name` is that of the stack, and files hold nothing else.

    `arrange` returns a view of Megatron's parameter with the checkpoint's order of elements. If it
    has one axis more, then `dim` and the next count as one.

    A parameter may consist of equal blocks, one for each head, with some rows of each of its
    tensors in every block. `rows` then gives their number from transformers' config. Entries with
    the same name lie one after another in the stored tensor.
    """

    name: str
    dim: int | None = None  # along which tensor parallelism cuts it, if at all
    stack: str | None = None
    arrange: Callable[[Tensor], Tensor] | None = None
    rows: Callable[[Any], int] | None = None


# By the name of a parameter or buffer in Megatron's layer, without an expert's number. `linear_qkv`
# may hold three tensors, and another parameter several of equal size, one after another. A single
# tensor for `linear_qkv` or `linear_fc1` holds q, k and v, or gate and up, one after another.
TensorNames = Mapping[str, Sequence[StoredTensor]]


def mlp_tensors(megatron: str, stored: str) -> TensorNames:
    return {
        f"{megatron}.linear_fc1.weight": [
            StoredTensor(f"{stored}.{half}_proj.weight", 0) for half in ("gate", "up")
        ],
        f"{megatron}.linear_fc1.bias": [
            StoredTensor(f"{stored}.{half}_proj.bias", 0) for half in ("gate", "up")
        ],
        f"{megatron}.linear_fc2.weight": [StoredTensor(f"{stored}.down_proj.weight", 1)],
        f"{megatron}.linear_fc2.bias": [StoredTensor(f"{stored}.down_proj.bias")],
    }


_USUAL_TENSORS: TensorNames = {
    # Transformer Engine fuses each norm with the layer after it.
    "input_layernorm.weight": [StoredTensor("input_layernorm.weight")],
    "self_attention.linear_qkv.layer_norm_weight": [StoredTensor("input_layernorm.weight")],
    "pre_mlp_layernorm.weight": [StoredTensor("post_attention_layernorm.weight")],
    "mlp.linear_fc1.layer_norm_weight": [StoredTensor("post_attention_layernorm.weight")],
    "self_attention.linear_qkv.weight": [
        StoredTensor(f"self_attn.{letter}_proj.weight", 0) for letter in "qkv"
    ],
    "self_attention.linear_qkv.bias": [
        StoredTensor(f"self_attn.{letter}_proj.bias", 0) for letter in "qkv"
    ],
    "self_attention.q_layernorm.weight": [StoredTensor("self_attn.q_norm.weight")],
    "self_attention.k_layernorm.weight": [StoredTensor("self_attn.k_norm.weight")],
    "self_attention.linear_proj.weight": [StoredTensor("self_attn.o_proj.weight", 1)],
    "self_attention.linear_proj.bias": [StoredTensor("self_attn.o_proj.bias")],
    **mlp_tensors("mlp", "mlp"),
    "mlp.router.weight": [StoredTensor("mlp.gate.weight")],
    "mlp.experts.linear_fc1.weight": [
        StoredTensor("mlp.experts.{}.gate_proj.weight", 0, stack="mlp.experts.gate_up_proj"),
        StoredTensor("mlp.experts.{}.up_proj.weight", 0, stack="mlp.experts.gate_up_proj"),
    ],
    "mlp.experts.linear_fc2.weight": [
        StoredTensor("mlp.experts.{}.down_proj.weight", 1, stack="mlp.experts.down_proj")
    ],
}

# The parameters that may hold a layer's norm, by its place.
_NORM_WEIGHTS = {
    "before_attention": ("input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
    "after_attention": ("self_attn_bda.norm.weight",),
    "before_mlp": ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
    "after_mlp": ("mlp_bda.norm.weight",),
}

# The checks that all families share, each named after the field of the config that it reads.
SHARED_CHECKS = (
    "configuration_files",
    "hidden_act",
    "is_causal",
    "layer_types",
    "partial_rotary_factor",
    "per_layer_config",
    "quantization_config",
    "rope_parameters",
    "rope_type",
)

# A subclass may have one of these names for something of its own.
_MEMBER_TYPES: dict[str, tuple[Any, str]] = {
    "text_config": (str | None, "the name of a field"),
    "prefixes": (Mapping, "a dict"),
    "layer_norms": (Mapping, "a dict"),
    "layer_types": (Collection, "a list"),
    "scales": (Callable, "a method"),
}


def check_members(family: Family | type[Family], names: Collection[str] = _MEMBER_TYPES) -> None:
    kind = family if isinstance(family, type) else type(family)
    for name in names:
        value, (wanted, words) = getattr(family, name), _MEMBER_TYPES[name]
        if not isinstance(value, wanted):
            raise TypeError(
                f"{kind.__name__}.{name} must be {words}, not a {type(value).__name__}; "
                "if it is not meant as the member of rlcore.Family, give it another name"
            )


class Family:
    """How a family of transformers' models maps to Megatron's `GPTModel`.

    Subclass it for `register_family`.

    As it is, it describes a Llama without biases. `config` is transformers' config, with its
    defaults filled in.
    """

    model_type: ClassVar[str]  # as in config.json
    class_name: ClassVar[str]  # how transformers' classes begin, such as "Llama"
    tensors: ClassVar[TensorNames] = _USUAL_TENSORS
    # Whether transformers heeds `partial_rotary_factor` in this family.
    partial_rotary: ClassVar[bool] = False
    # Whether LoRA adapts a stored tensor of q, k and v, or of gate and up, as one projection. PEFT
    # does. Otherwise each has an adapter of its own, under Llama's name.
    adapts_fused: ClassVar[bool] = False
    # The entries of `layer_types` that it builds. "sliding_attention" comes with a window.
    layer_types: ClassVar[Sequence[str]] = ("full_attention",)
    # In a multimodal checkpoint: the field of config.json that holds the text model's config, and
    # from each way in which its tensors' names may begin to how they begin in a causal LM. The
    # first is the way of transformers' modules.
    text_config: ClassVar[str | None] = None
    prefixes: ClassVar[Mapping[str, str]] = {}
    # Those of `SHARED_CHECKS` that are skipped. The family answers for these fields itself.
    waived_checks: ClassVar[Sequence[str]] = ()
    # Whether transformers reads `rope_parameters` for each entry of the config's `layer_types`.
    rope_by_layer_type: ClassVar[bool] = False
    # The checkpoint's name for each norm that a layer has, by its place: before or after the
    # attention or the MLP. A norm after one comes before the residual sum.
    layer_norms: ClassVar[Mapping[str, str]] = {
        "before_attention": "input_layernorm",
        "before_mlp": "post_attention_layernorm",
    }
    # Under `qk_layernorm`, whether a token's heads are normalized as one vector.
    qk_norm_spans_heads: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_members(cls, ("text_config", "layer_norms"))  # these are read from the class
        for name, known in (("waived_checks", SHARED_CHECKS), ("layer_norms", _NORM_WEIGHTS)):
            if not set(stated := getattr(cls, name)) <= set(known):
                raise ValueError(
                    f"{cls.__name__}.{name} may hold {', '.join(known)}, but is {stated!r}"
                )
        if cls.layer_norms is not Family.layer_norms:  # also if inherited, beside new `tensors`
            norms = {
                weight: [StoredTensor(f"{name}.weight")]
                for place, name in cls.layer_norms.items()
                for weight in _NORM_WEIGHTS[place]
            }
            cls.tensors = {**cls.tensors, **norms}

    def __init__(self, config: Any) -> None:
        self.config = config
        if self.text_config:
            self._whole_config, self.config = config, getattr(config, self.text_config)

    @functools.cached_property  # so that a subclass can assign it
    def whole_config(self) -> Any:
        """Of which `config` is the text model's part."""
        return self._whole_config if self.text_config else self.config

    @property
    def head_size(self) -> int:
        """Of a query."""
        return (
            getattr(self.config, "head_dim", None)
            or self.config.hidden_size // self.config.num_attention_heads
        )

    @property
    def output_bias(self) -> bool:
        """Whether the attention's output projection has one."""
        return False

    def scales(self) -> dict[str, float]:
        """Factors on the "embedding", on what attention and MLP add to the "residual" stream, and
        on the "logits". A value head takes none.
        """
        return {}

    def settings(self) -> dict[str, Any]:
        """Fields of Megatron's `TransformerConfig`.

        Raise a ValueError if they would not give transformers' model.
        """
        config = self.config
        if "hidden_act" not in self.waived_checks and config.hidden_act not in ("silu", "swish"):
            raise ValueError(f"hidden_act={config.hidden_act!r} is not supported")
        return {
            "num_layers": config.num_hidden_layers,
            "hidden_size": config.hidden_size,
            # A config may have none if all its layers have experts.
            "ffn_hidden_size": getattr(config, "intermediate_size", None),
            "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": self.head_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
            "add_qkv_bias": False,
            "qk_layernorm": False,
            "hidden_dropout": 0.0,
            "attention_dropout": config.attention_dropout or 0.0,
        }

    def edit_layer(self, layer: Any, megatron_config: Any) -> None:
        """Changes Megatron's `TransformerLayerSubmodules` in place, before any layer is built from
        them.
        """
        attention, all_biases = layer.self_attention.submodules, megatron_config.add_bias_linear
        if all_biases and not megatron_config.add_qkv_bias:
            attention.linear_qkv = set_bias(attention.linear_qkv, False)
        if all_biases != self.output_bias:
            attention.linear_proj = set_bias(attention.linear_proj, self.output_bias)

    def is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        """Whether a stack of experts that comes in this shape has its last two axes swapped."""
        return False

    def why_left_out(self, name: str) -> str | None:
        """A note for the user, if this tensor of a checkpoint is not loaded on purpose."""
        return None

    def saved_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        """What `save_pretrained` writes to config.json, given the fields that it would write."""
        return fields


def refuse(unsupported: Mapping[str, Any]) -> None:
    for name, present in unsupported.items():
        if present:
            raise ValueError(f"{name} is not supported")


def window_settings(window: int | None, layer_types: Sequence[str] | None = None) -> dict[str, Any]:
    """Without `layer_types`, all layers slide if there is a window."""
    slides = (
        None if layer_types is None else [int(kind == "sliding_attention") for kind in layer_types]
    )
    if window is None or not any(slides or [True]):
        return {}
    refuse({f"sliding_window={window}": window < 1})
    # Megatron counts the earlier keys.
    return {"window_size": (window - 1, 0), "window_attn_skip_freq": slides}


def expert_settings(
    config: Any, *, experts: int, columns: int, is_sparse: Callable[[int], bool]
) -> dict[str, Any]:
    """What all families with experts share."""
    # As in transformers, the auxiliary loss is off unless the config asks for the router's logits.
    has_loss = getattr(config, "output_router_logits", False)
    coefficient = getattr(config, "router_aux_loss_coef", 0.0) if has_loss else 0.0
    return {
        "num_moe_experts": experts,
        "moe_ffn_hidden_size": columns,
        "moe_router_topk": config.num_experts_per_tok,
        "moe_router_pre_softmax": False,
        "moe_layer_freq": [int(is_sparse(layer)) for layer in range(config.num_hidden_layers)],
        "moe_aux_loss_coeff": coefficient,
        "moe_router_dtype": "fp32",
        "moe_token_dispatcher_type": "alltoall",
    }
