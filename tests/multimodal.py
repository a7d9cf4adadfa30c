"""Small random multimodal checkpoints, and what transformers makes of them."""

import copy
import json

import torch

from tests import folders as f
from tests import tiny as t

# The ids from here on mark images and videos.
TEXT_IDS = t.VOCAB - 4
START, END, VIDEO, IMAGE = range(TEXT_IDS, t.VOCAB)
EOS = 2
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": t.VOCAB,
    "max_position_embeddings": 256,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
_VISION = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 2}
_QWEN_VISION = _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START, "vision_end_token_id": END}
_QWEN3_VL = _QWEN | {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
# Its tiny heads often give nearly 0. Under a small epsilon, their norm magnifies rounding, in transformers too.
_DELTA_NET = t.DELTA_NET | {"rms_norm_eps": 1e-2}


def _text(sections, **fields):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "mrope_interleaved": True}
    return {"text_config": _TEXT | {"rope_parameters": rope} | fields}


# As the hub's config has them, where much is left to transformers' defaults.
_GEMMA_TEXT = _TEXT | {
    "sliding_window": 5,
    "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
MODELS = {
    "gemma3": {
        "text_config": _GEMMA_TEXT,
        "vision_config": _VISION
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "vision_use_head": False},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "qwen3_vl": _QWEN3_VL | _text([4, 2, 2], attention_bias=True) | {"tie_word_embeddings": True},
    # Its text config ties the embeddings by default, which the whole model's class does not heed.
    "qwen3_vl_moe": _QWEN3_VL | _text([4, 2, 2], **_EXPERTS, mlp_only_layers=[1]),
    "qwen3_5": _QWEN | _text([1, 1, 0], **_DELTA_NET) | {"vision_config": _QWEN_VISION, "tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN | _text([1, 1, 0], **_DELTA_NET, **t.GATED_EXPERTS) | {"vision_config": _QWEN_VISION},
}
# As the hub's Qwen2.5-VL, with the text model's fields at the top.
FLAT = {
    "model_type": "qwen2_5_vl",
    **{name: value for name, value in _TEXT.items() if name != "head_dim"},
    **_QWEN,
    "initializer_range": 0.15,
    "rope_theta": 100.0,
    "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]},
    "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
}


def save_multimodal(path, name):
    """With the names and layouts of the hub's checkpoints."""
    from transformers import AutoConfig, AutoModelForImageTextToText

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **copy.deepcopy(MODELS[name])))
    for own, parameter in model.named_parameters():
        # Around what a norm starts from, since some add 1 to their weight.
        mean = parameter.data.mean() if "norm" in own else -3.0 * own.endswith("A_log")
        parameter.data.normal_(mean, 0.15)
    model.save_pretrained(first := path.with_name(f"{name}-by-transformers"), max_shard_size="60KB")
    for file in PROCESSOR_FILES:
        (first / file).write_text(json.dumps({"from": file}))

    def as_on_the_hub(stored):
        if name == "qwen3_vl_moe":
            stacks = {own: x for own, x in model.state_dict().items() if ".experts." in own}
            return stored | {own: x.mT.contiguous() for own, x in stacks.items()}
        if name.startswith("qwen3_5"):
            return stored | {"mtp.fc.weight": torch.randn(3, 5).bfloat16(), "mtp.norm.weight": torch.randn(3)}
        return stored

    fields = {"text_config": _GEMMA_TEXT} if name == "gemma3" else {}
    return f.edited_copy(first, path, fields, as_on_the_hub)


def load(folder, dtype=torch.float64):
    """As the class that the config names. No tensor may be missing or left over."""
    import transformers

    options = {"dtype": dtype, "experts_implementation": "eager", "output_loading_info": True}
    model, info = getattr(transformers, f.read_config(folder)["architectures"][0]).from_pretrained(folder, **options)
    assert not info["missing_keys"] and not info["unexpected_keys"] and not info["mismatched_keys"], info
    return model.eval()


def is_text(name):
    return "language_model." in name or name == "lm_head.weight"


def as_text(batch):
    """With no id of an image. Padding stays -1."""
    return batch | {"input_ids": batch["input_ids"].fmod(TEXT_IDS)}


@torch.no_grad()
def logits_with_an_image(model):
    ids = torch.tensor([[5, START, *[IMAGE] * 4, END, 7, 9]])
    generator, kinds = torch.Generator().manual_seed(0), (ids == IMAGE).long()
    if model.config.model_type == "gemma3":
        image = {"pixel_values": torch.randn(1, 3, 8, 8, generator=generator), "token_type_ids": kinds}
    else:
        image = {"pixel_values": torch.randn(16, 24, generator=generator), "mm_token_type_ids": kinds}
        image["image_grid_thw"] = torch.tensor([[1, 4, 4]])
    return model(input_ids=ids, **image).logits
