"""The folders that PEFT writes and reads."""

import json
import resource
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import rlcore
from rlcore import add_lora, load_adapter, megatron_forward_backward, save_adapter
from tests import adapters as a
from tests import tiny as t
from tests.checks import Checks
from tests.functional.models.lora.adapted import ADAPTERS, BATCH, assert_scores, train

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
HONOURED = ADAPTERS | {
    "regex": {"target_modules": r".*\.[13]\.(self_attn\.k|mlp\.gate)_proj", "exclude_modules": ["3.mlp.gate_proj"]},
    "first_layer": {"layers_to_transform": 0, "layers_pattern": "layers", "init_lora_weights": "gaussian"},
    "dropout": {"lora_dropout": 0.1},
}
# name: PEFT's settings, and the error
REFUSED = {
    "dora": ({"use_dora": True}, "use_dora=True is not supported"),
    "bias": ({"bias": "all"}, "bias must be one of 'none'"),
    "lora_bias": ({"lora_bias": True, "target_modules": ["q_proj"]}, "lora_bias=True"),
    "modules_to_save": ({"modules_to_save": ["norm"]}, r"modules_to_save=\['norm'\]"),
    "pissa": ({"init_lora_weights": "pissa"}, "init_lora_weights .* not 'pissa'"),
    "head": ({"target_modules": ["q_proj", "lm_head"]}, "'lm_head.* no attention or MLP projection"),
}
# name: a change to the config, and the error
EDITED = {
    "unknown": ({"use_newer_method": True}, "use_newer_method=True is not supported"),
    "kind": ({"peft_type": "IA3"}, "peft_type"),
    "rank": ({"r": 5}, r"is \[4, 32\], but the model and config imply \[5, 32\]"),
    "text": ({"lora_alpha": "6"}, "lora_alpha must be a number"),
    "fewer": ({"target_modules": ["q_proj"]}, "does not call for it"),
    "regex": ({"target_modules": "("}, CONFIG),
}

checks = Checks()


def start(run):
    rlcore.init_distributed()
    return SimpleNamespace(**vars(run), load=lambda **options: rlcore.load_pretrained(run.folder, **options))


def copy(run, name):
    return Path(shutil.copytree(run.root / "all", run.root / name))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_refused(run, path, pattern, kind=ValueError):
    model = run.load()
    with pytest.raises(kind, match=pattern):
        load_adapter(model, path)
    assert all(parameter.requires_grad for parameter in model[0].parameters())


@checks.add
def an_adapter_and_its_merged_model_share_no_folder(run):
    model = run.load()
    load_adapter(model, run.root / "all")
    with pytest.raises(ValueError, match="holds an adapter"):
        rlcore.save_pretrained(model, copy(run, "with-adapter"))
    rlcore.save_pretrained(model, run.root / "merged-first")
    with pytest.raises(ValueError, match="holds a whole model"):
        save_adapter(model, run.root / "merged-first")


@checks.add
def replacing_the_base_leaves_the_adapters_master_weights(run):
    model = run.load(dtype=torch.bfloat16)
    add_lora(model, rank=2, alpha=2)
    model = rlcore.wrap_ddp(model)
    optimizer = rlcore.make_optimizer(model, lr=1e-3)
    masters = [x.main_param.data.add_(1e-5) for x in model[0].parameters() if x.requires_grad]
    before = [master.clone() for master in masters]
    with rlcore.without_lora(model):
        rlcore.load_weights(model, dict(rlcore.export_weights(model)), optimizer=optimizer)
    assert masters and all(map(torch.equal, masters, before))


@checks.each(HONOURED)
def loads(run, name):
    model = run.load()
    load_adapter(model, run.root / name)
    assert_scores(model, run.wanted[name])
    save_adapter(model, run.root / "ours" / name)
    load_adapter(model, run.root / "ours" / name)
    if name == "dropout":
        assert train(model)["loss"] != train(model)["loss"]


@checks.each(REFUSED)
def refuses(run, name):
    assert_refused(run, run.root / name, REFUSED[name][1])


@checks.each(EDITED)
def refuses_an_edited_config(run, name):
    path, (change, pattern) = copy(run, f"edited-{name}"), EDITED[name]
    (path / CONFIG).write_text(json.dumps(json.loads((path / CONFIG).read_text()) | change))
    assert_refused(run, path, pattern)


@checks.add
def refuses_damaged_weights(run):
    path = copy(run, "damaged")
    tensors = load_file(run.root / "all" / WEIGHTS)
    expert = "base_model.model.model.layers.0.mlp.experts.lora_A.weight"
    save_file(tensors | {expert: torch.ones(4, 32)}, path / WEIGHTS)
    assert_refused(run, path, "experts cannot take adapters")
    save_file(dict(list(tensors.items())[1:]), path / WEIGHTS)
    assert_refused(run, path, "has no tensor 'model.layers")
    (path / WEIGHTS).write_bytes((path / WEIGHTS).read_bytes()[:-9])
    assert_refused(run, path, "is damaged")
    (path / WEIGHTS).unlink()
    assert_refused(run, path, f"has no {WEIGHTS}", OSError)


@checks.add
def a_write_that_fails_leaves_things_as_they_were(run):
    model, path = run.load(), copy(run, "full/old")
    add_lora(model, rank=2, alpha=2)
    (path / "notes.txt").write_text("mine")
    before, limits = contents(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        for target in (path, path.with_name("new")):
            with pytest.raises(OSError, match="too large"):
                save_adapter(model, target)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(path) == before and list(path.parent.iterdir()) == [path]
    save_adapter(model, path)
    assert contents(path).keys() == before.keys()
    assert (path / WEIGHTS).stat().st_mode == (path / "notes.txt").stat().st_mode
    load_adapter(model, path)


@checks.add
def a_value_head_trains_and_is_saved(run):
    def values(model):
        return megatron_forward_backward(model, BATCH, rlcore.ValuesPostProcessor(), max_tokens=64)["values"]

    model = run.load(head="value")
    load_adapter(model, run.root / "all")
    for parameter in model[0].output_layer.parameters():
        assert parameter.requires_grad
        parameter.data += 0.25
    save_adapter(model, run.root / "ours/critic")
    torch.save(values(model), run.root / "values.pt")
    again = run.load(head="value")
    load_adapter(again, run.root / "ours/critic")
    assert values(again).equal(values(model))
    assert_refused(run, run.root / "ours/critic", "head='value'")


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    folder, root = tiny("qwen2"), tmp_path_factory.mktemp("adapters")
    for name, config in (HONOURED | {name: config for name, (config, _) in REFUSED.items()}).items():
        a.save_with_peft(folder, root / name, **config)
    run = SimpleNamespace(folder=folder, root=root, wanted={x: a.expected(folder, root / x, BATCH) for x in HONOURED})
    return SimpleNamespace(**vars(run), outcomes=checks.run(1, start, run))


@pytest.mark.parametrize("check", checks)
def test_adapter_folders(run, check):
    run.outcomes.assert_passed(check)


@pytest.mark.parametrize("name", HONOURED)
def test_peft_loads_ours(run, name):
    actual = a.expected(run.folder, run.root / "ours" / name, BATCH)
    for part in ("tokens", "gradients"):
        t.assert_matches(actual[part], run.wanted[name][part], tolerance=1e-9)


def test_peft_loads_our_critic(run):
    import peft
    from transformers import AutoModelForTokenClassification

    base = AutoModelForTokenClassification.from_pretrained(run.folder, num_labels=1)
    model = peft.PeftModel.from_pretrained(base, run.root / "ours/critic").eval()
    wanted = model(BATCH["input_ids"].clamp(min=0)).logits[..., 0].roll(1, 1) * t.scored(BATCH)
    t.assert_matches({"values": torch.load(run.root / "values.pt")}, {"values": wanted})
