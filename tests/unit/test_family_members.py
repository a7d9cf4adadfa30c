"""What a subclass of `Family` inherits, and names of its own that are also those of members."""

import pytest

from rlcore import Family, StoredTensor
from rlcore.models.families import FAMILIES
from rlcore.models.hf import read_architecture


def test_inherited_norms_join_a_table_of_the_subclass():
    own = {"mlp.linear_fc1.weight": [StoredTensor("mlp.gate_up_proj.weight", 0)]}
    gemma = FAMILIES["gemma3_text"]
    assert type("Own", (gemma,), {"tensors": {**Family.tensors, **own}}).tensors == {**gemma.tensors, **own}


def read_with_attribute(monkeypatch, name, value):
    class Own(Family):
        model_type = "llama"

        def __init__(self, config):
            super().__init__(config)
            setattr(self, name, value)

    monkeypatch.setitem(FAMILIES, "llama", Own)
    return read_architecture({"model_type": "llama"})


def test_a_subclass_may_assign_whole_config(monkeypatch):
    assert read_with_attribute(monkeypatch, "whole_config", "own").family.whole_config == "own"


@pytest.mark.parametrize("name", ["text_config", "prefixes", "layer_norms", "scales"])
def test_a_members_name_for_something_else_is_refused(monkeypatch, name):
    with pytest.raises(TypeError, match=f"Own.{name} must be .*another name"):
        read_with_attribute(monkeypatch, name, ["something", "else"])


def test_so_is_a_property_in_place_of_what_the_class_declares():
    with pytest.raises(TypeError, match=r"Own\.text_config must be the name of a field, not a property"):
        type("Own", (Family,), {"text_config": property(lambda self: self.config.text_config)})
