"""Heads and adapters as transformers and PEFT write them for each task, in both directions."""

import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlcore
from tests import adapters as a
from tests import folders as f
from tests.checks import Checks

CLASSES = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "FEATURE_EXTRACTION": "",
}
CLASSIFIERS = ("SEQ_CLS", "TOKEN_CLS")
IDS = f.BATCH["input_ids"]
checks = Checks()


def start(folder, scratch):
    """`bases` has the model as transformers saves it for each task."""
    rlcore.init_distributed()
    run = SimpleNamespace(new_path=lambda: Path(tempfile.mkdtemp(dir=scratch), "new"), bases={"CAUSAL_LM": folder})
    for task in CLASSIFIERS:
        model = load_base(folder, task)
        randomize(model.score.parameters())
        model.save_pretrained(run.bases.setdefault(task, run.new_path()))
    return run


def load_base(folder, task, **options):
    import transformers

    options |= {"num_labels": 1, "pad_token_id": None} if task in CLASSIFIERS else {}
    return getattr(transformers, "AutoModel" + CLASSES[task]).from_pretrained(folder, **options).eval()


def randomize(parameters):
    for parameter in parameters:
        parameter.data.normal_(0, 0.2)


@torch.no_grad()
def scores(model, task):
    """As `folders.scores_in_rlcore`."""
    if task == "SEQ_CLS":
        return torch.tensor([[model(row[None, :end]).logits.item() for end in range(1, len(row))] for row in IDS])
    logits = model(IDS).logits[:, :-1]
    return logits[..., 0] if task == "TOKEN_CLS" else logits.log_softmax(2).gather(2, IDS[:, 1:, None])[..., 0]


def write_with_peft(run, base, task, **config):
    import peft

    config = peft.LoraConfig(**{"task_type": task, "target_modules": a.ALL, "lora_dropout": 0.05} | config)
    model = peft.get_peft_model(load_base(run.bases[base], task), config).eval()
    randomize(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(path := run.new_path())
    return model, path


def read_with_peft(path):
    """By the class and the base model that the folder itself names."""
    import peft

    task = json.loads((path / "adapter_config.json").read_text())["task_type"]
    options = {"num_labels": 1, "pad_token_id": None} if task in CLASSIFIERS else {}
    return task, scores(getattr(peft, "AutoPeftModel" + CLASSES[task]).from_pretrained(path, **options).eval(), task)


def head_of(task):
    return "value" if task in CLASSIFIERS else "lm"


@checks.each(
    ["CAUSAL_LM:CAUSAL_LM", *(f"{base}:{task}" for task in CLASSIFIERS for base in ("CAUSAL_LM", *CLASSIFIERS))]
)
def there_and_back(run, case):
    base, task = case.split(":")
    theirs, path = write_with_peft(run, base, task)
    model = rlcore.load_pretrained(run.bases[base], head=head_of(task))
    with f.rlcore_warnings() as warnings:
        rlcore.load_adapter(model, path)
        rlcore.save_adapter(model, saved := run.new_path())
    f.assert_close(f.scores_in_rlcore(model, head_of(task)), scores(theirs, task))
    saved_task, saved_scores = read_with_peft(saved)
    f.assert_close(saved_scores, scores(theirs, task))
    assert (saved_task, warnings) == (task, [])


@checks.each(["all-linear", r"layers\.[12]\.mlp\.up_proj"])
def an_adapter_of_a_model_without_a_head_loads(run, targets):
    theirs, path = write_with_peft(run, "CAUSAL_LM", "FEATURE_EXTRACTION", target_modules=targets)
    whole, model = load_base(run.bases["CAUSAL_LM"], "CAUSAL_LM"), rlcore.load_pretrained(run.bases["CAUSAL_LM"])
    whole.model = theirs.merge_and_unload()
    rlcore.load_adapter(model, path)
    f.assert_close(f.scores_in_rlcore(model), scores(whole, "CAUSAL_LM"))


@checks.each([f"{base}:{bias}" for base in ("CAUSAL_LM", *CLASSIFIERS) for bias in (0, 0.5)])
def a_new_adapter_keeps_the_class_where_that_is_exact(run, case):
    base, bias = case.split(":")
    model = rlcore.load_pretrained(run.bases[base], head="value")
    rlcore.add_lora(model, rank=2, alpha=2)
    randomize(parameter for parameter in model[0].parameters() if parameter.requires_grad)
    model[0].output_layer.bias.data.fill_(float(bias))
    with f.rlcore_warnings() as warnings:
        rlcore.save_adapter(model, saved := run.new_path())
    task, saved_scores = read_with_peft(saved)
    f.assert_close(f.scores_in_rlcore(model, "value"), saved_scores)
    assert task == ("SEQ_CLS" if case == "SEQ_CLS:0" else "TOKEN_CLS")
    assert ["saved as TOKEN_CLS" in warning for warning in warnings] == [True] * (case == "SEQ_CLS:0.5")


@checks.each(["SEQ_CLS:score.weight", "TOKEN_CLS:score.weight", "TOKEN_CLS:score.bias"])
def a_head_that_was_trained_and_is_missing_is_refused(run, case):
    task, name = case.split(":")
    folder = f.edited_copy(run.bases[task], run.new_path(), None, lambda x: {k: x[k] for k in x.keys() - {name}})
    with pytest.raises(ValueError, match=f"no tensor '{name}'"):
        rlcore.load_pretrained(folder, head="value")

    file = write_with_peft(run, task, task)[1] / "adapter_model.safetensors"
    save_file({key: x.clone() for key, x in load_file(file).items() if not key.endswith(name)}, file)
    with pytest.raises(ValueError, match=f"no tensor '{name}'"):
        rlcore.load_adapter(rlcore.load_pretrained(run.bases[task], head="value"), file.parent)


@checks.add
def a_name_in_modules_to_save_that_matches_nothing_means_nothing(run):
    theirs, path = write_with_peft(run, "CAUSAL_LM", "CAUSAL_LM", modules_to_save=["pooler"])
    model = rlcore.load_pretrained(run.bases["CAUSAL_LM"])
    rlcore.load_adapter(model, path)
    f.assert_close(f.scores_in_rlcore(model), scores(theirs, "CAUSAL_LM"))


@checks.add
def the_base_model_goes_by_its_name_on_the_hub(run):
    with mock.patch("huggingface_hub.snapshot_download", return_value=run.bases["CAUSAL_LM"]):
        model = rlcore.load_pretrained("someone/tiny")
    rlcore.add_lora(model, rank=2, alpha=2)
    rlcore.save_adapter(model, saved := run.new_path())
    assert json.loads((saved / "adapter_config.json").read_text())["base_model_name_or_path"] == "someone/tiny"


@checks.each(["other weights train", "may no longer be those", "layernorm_epsilon=0.1"])
def what_an_adapter_cannot_hold_is_named(run, words):
    model = rlcore.load_pretrained(run.bases["CAUSAL_LM"], **{"layernorm_epsilon": 0.1} if "=" in words else {})
    if "no longer" in words:
        rlcore.load_weights(model, {name: 2 * x for name, x in rlcore.export_weights(model)})
    rlcore.add_lora(model, rank=2, alpha=2)
    model[0].decoder.final_layernorm.weight.requires_grad_("train" in words)
    with f.rlcore_warnings() as warnings:
        rlcore.save_adapter(model, run.new_path())
    assert [words in warning for warning in warnings] == [True]


@checks.each([1, 2])
def a_checkpoint_with_another_base_is_named(run, factor):
    first, resumed = (rlcore.load_pretrained(run.bases["CAUSAL_LM"]) for _ in range(2))
    for model in (first, resumed):
        rlcore.add_lora(model, rank=2, alpha=2)
    first[0].decoder.final_layernorm.weight.data *= factor
    rlcore.save_checkpoint(folder := run.new_path(), 1, first)
    rlcore.load_checkpoint(folder, resumed)
    with f.rlcore_warnings() as warnings:
        rlcore.save_adapter(resumed, run.new_path())
    assert ["may no longer be those" in warning for warning in warnings] == [True] * (factor != 1)


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    return checks.run(1, start, tiny("qwen2"), tmp_path_factory.mktemp("classifiers"))


@pytest.mark.parametrize("check", checks)
def test_classifiers(outcomes, check):
    outcomes.assert_passed(check)
