"""A model's weights under their Hugging Face names."""

from pathlib import Path

from safetensors.torch import load_file

import rlcore
from tests import tiny as t

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


def stored_in(folder):
    return {name: x for file in Path(folder).glob("*.safetensors") for name, x in load_file(file).items()}


def in_memory(folder):
    return {name: x.detach().float() for name, x in t.transformers_model(folder).named_parameters()}


def scaled(weights, factor):
    return {name: x * factor for name, x in weights.items()}


def assert_holds(model, weights):
    t.assert_matches(dict(rlcore.export_weights(model)), weights, 0)


def score(model):
    return rlcore.megatron_forward_backward(model, t.make_batch([8, 6]), rlcore.LogprobsPostProcessor())
