"""What a subclass of `Family` inherits, and names of its own that are also those of members."""

from rlcore import Family, StoredTensor
from rlcore.models.families import FAMILIES


def test_inherited_norms_join_a_table_of_the_subclass():
    own = {"mlp.linear_fc1.weight": [StoredTensor("mlp.gate_up_proj.weight", 0)]}
    gemma = FAMILIES["gemma3_text"]
    assert type("Own", (gemma,), {"tensors": {**Family.tensors, **own}}).tensors == {**gemma.tensors, **own}
