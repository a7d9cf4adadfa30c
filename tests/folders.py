"""Edited copies of model folders, and what rlcore and transformers compute from one."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import rlcore
from rlcore._checks import warn_once
from rlcore.models.families import FAMILIES
from tests import tiny as t
from tests.launch import code_of

BATCH = {"input_ids": torch.randint(t.VOCAB, (2, 9), generator=torch.Generator().manual_seed(0))}


def edited_copy(source, target, fields=None, tensors=None):
    """`fields` go into config.json. `tensors` maps the stored ones to those of the copy, which has a single file."""
    target = Path(shutil.copytree(source, target, ignore=shutil.ignore_patterns("model*.safetensors*")))
    (target / "config.json").write_text(json.dumps(read_config(target) | (fields or {})))
    stored = {name: x for file in Path(source).glob("*.safetensors") for name, x in load_file(file).items()}
    save_file(tensors(stored) if tensors else stored, target / "model.safetensors", {"format": "pt"})
    return target


def manuals_family(name):
    """Registers it for the length of a `with`."""
    (code,) = (block for block in code_of("docs/guides/new-family.md") if f"class {name}(" in block)
    with mock.patch.dict(FAMILIES):
        exec(code, {"rlcore": rlcore})
        return mock.patch.dict(FAMILIES, dict(FAMILIES))


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def scores_in_rlcore(model, head="lm"):
    """Logprobs or values, from the second token on."""
    processor = rlcore.LogprobsPostProcessor() if head == "lm" else rlcore.ValuesPostProcessor()
    (scores,) = rlcore.megatron_forward_backward(model, BATCH, processor).values()
    return scores[:, 1:]


@torch.no_grad()
def scores_in_transformers(folder, kind="ForCausalLM"):
    """The same, and the names of the tensors that transformers missed or had no place for."""
    import transformers

    options = {"dtype": torch.float64, "experts_implementation": "eager", "output_loading_info": True}
    model, info = getattr(transformers, "AutoModel" + kind).from_pretrained(folder, **options)
    ids = BATCH["input_ids"]
    if kind == "ForCausalLM":
        scores = model(ids).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0]
    elif kind == "ForTokenClassification":
        scores = model(ids).logits[:, :-1, 0]
    else:
        scores = torch.tensor([[model(row[None, :end]).logits.item() for end in range(1, len(row))] for row in ids])
    return scores, {*info["missing_keys"], *info["unexpected_keys"]}


def assert_close(actual, wanted):
    t.assert_matches({"scores": actual}, {"scores": wanted})


@contextlib.contextmanager
def rlcore_warnings():
    """Yields a list that afterwards holds the messages."""
    messages = []
    warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    package = str(Path(rlcore.__file__).parent)
    messages += [str(warning.message) for warning in caught if warning.filename.startswith(package)]
