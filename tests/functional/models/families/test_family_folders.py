"""What is particular to some families' folders, and families that a user adds."""

import functools
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import rlcore
from rlcore.models import _load
from rlcore.models.families import FAMILIES
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks
from tests.functional.weights import scaled, stored_in
from tests.ranks import run_ranks, same_error

checks = Checks()
Phi3 = FAMILIES["phi3"]


def start(folders, scratch):
    rlcore.init_distributed()

    def new_path():
        return Path(tempfile.mkdtemp(dir=scratch), "model")

    return SimpleNamespace(folders=folders, new_path=new_path)


@checks.each(["glm4_moe", "deepseek_v3"])
def the_prediction_layer_is_left_out_with_a_note_and_saving_says_so(run, name):
    extra = {"model.layers.4.eh_proj.weight": torch.ones(2), "model.layers.4.enorm.weight": torch.ones(2)}
    fields = {"num_nextn_predict_layers": 1}
    folder = f.edited_copy(run.folders[name], run.new_path(), fields, lambda stored: stored | extra)
    with f.rlcore_warnings() as notes:
        model = rlcore.load_pretrained(folder)
    assert len(notes) == 1 and "multi-token prediction layer model.layers.4 is left out" in notes[0]
    with pytest.warns(UserWarning, match="the saved model has no multi-token prediction layer"):
        rlcore.save_pretrained(model, saved := run.new_path())
    assert f.read_config(saved)["num_nextn_predict_layers"] == 0
    with f.rlcore_warnings() as notes:
        rlcore.save_pretrained(rlcore.load_pretrained(saved), run.new_path())
    assert not notes


@checks.add
def the_expert_bias_stays_float32_in_a_16_bit_model(run):
    model = rlcore.load_pretrained(run.folders["glm4_moe"], dtype=torch.bfloat16)
    f.scores_in_rlcore(model)
    stored = {name: x for name, x in stored_in(run.folders["glm4_moe"]).items() if name.endswith("correction_bias")}
    exported = dict(rlcore.export_weights(model))
    assert stored and all(exported[name].equal(x) for name, x in stored.items())


@checks.add
def an_expert_bias_trains_on_request_and_is_saved(run):
    model = rlcore.wrap_ddp(rlcore.load_pretrained(run.folders["glm4_moe"], moe_router_bias_update_rate=0.5))
    rlcore.megatron_forward_backward(model, f.BATCH, rlcore.LossPostProcessor(rlcore.NLLLoss()))
    rlcore.save_pretrained(model, saved := run.new_path())
    name = "model.layers.3.mlp.gate.e_score_correction_bias"
    assert (stored_in(saved)[name] - stored_in(run.folders["glm4_moe"])[name]).abs().max() == pytest.approx(0.5)
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(saved)[0])


@checks.add
def a_mistral_with_layer_types_slides_only_in_those_layers(run):
    fields = {"layer_types": ["full_attention", "sliding_attention"] * 2, "sliding_window": 3}
    folder = f.edited_copy(run.folders["mistral"], run.new_path(), fields)
    f.assert_close(f.scores_in_rlcore(rlcore.load_pretrained(folder)), f.scores_in_transformers(folder)[0])


OVERRIDES = {"window_size": (1, 0), "softmax_scale": 1.0, "glu_linear_offset": 2.0, "moe_router_pre_softmax": True}


@checks.each(OVERRIDES)
def an_override_of_a_familys_own_setting_is_not_saved(run, name):
    model = rlcore.load_pretrained(run.folders["gpt_oss"], **{name: OVERRIDES[name]})
    with pytest.raises(ValueError, match=f"GptOss has no counterpart of {name}="):
        rlcore.save_pretrained(model, run.new_path())


@checks.each(["gpt_oss", "glm4_moe"])
def fewer_layers_load_and_are_saved(run, name):
    model = rlcore.load_pretrained(run.folders[name], num_layers=3)
    rlcore.save_pretrained(model, saved := run.new_path())
    assert f.read_config(saved)["num_hidden_layers"] == 3
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(saved)[0])


@checks.add
def a_checkpoint_under_another_yarn_factor_is_refused(run):
    rlcore.save_checkpoint(checkpoints := run.new_path(), 1, rlcore.load_pretrained(run.folders["glm4_moe"]))
    rope = f.read_config(run.folders["glm4_moe"])["rope_parameters"] | {"attention_factor": 2.0}
    other = rlcore.load_pretrained(f.edited_copy(run.folders["glm4_moe"], run.new_path(), {"rope_parameters": rope}))
    with pytest.raises(ValueError, match="YaRN's attention factor"):
        rlcore.load_checkpoint(checkpoints, other)


@checks.add
def a_registered_family_needs_a_config_class(run):
    folder = f.edited_copy(run.folders["mistral"], run.new_path(), {"model_type": "unheard_of"})
    with mock.patch.dict(FAMILIES, unheard_of=Phi3), pytest.raises(ValueError, match=r"AutoConfig\.register"):
        rlcore.load_pretrained(folder)


@checks.add
def a_value_model_that_transformers_has_no_class_for_is_saved_with_a_warning(run):
    model = rlcore.load_pretrained(run.folders["glm4_moe"], head="value")
    with pytest.warns(UserWarning, match="transformers has no token classifier for glm4_moe"):
        rlcore.save_pretrained(model, saved := run.new_path())
    loaded = rlcore.load_pretrained(saved, head="value")
    assert torch.equal(f.scores_in_rlcore(loaded, "value"), f.scores_in_rlcore(model, "value"))


@checks.add
def lora_refuses_latent_attention_by_name(run):
    with pytest.raises(ValueError, match="LoRA does not support the attention layer LatentAttention"):
        rlcore.add_lora(rlcore.load_pretrained(run.folders["deepseek_v3"]), rank=2, alpha=2)


@checks.each(["glm4_moe", "gpt_oss"])
def lora_merges_into_a_folder_for_transformers(run, name):
    model = rlcore.load_pretrained(run.folders[name])
    rlcore.add_lora(model, rank=2, alpha=2)
    for parameter in filter(lambda x: x.requires_grad, model[0].parameters()):
        parameter.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))
    rlcore.save_pretrained(model, saved := run.new_path())
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(saved)[0])


@checks.add
def a_file_that_is_replaced_during_a_load_is_refused(run):
    file = f.edited_copy(run.folders["mistral"], run.new_path()) / "model.safetensors"

    def after_replacing(copy_weights, *args, **kwargs):
        os.replace(shutil.copy(file, file.with_name("new")), file)
        copy_weights(*args, **kwargs)

    replacing = mock.patch.object(_load, "copy_weights", functools.partial(after_replacing, _load.copy_weights))
    with replacing, pytest.raises(ValueError, match="was replaced while it was being loaded"):
        rlcore.load_pretrained(file.parent)


@checks.add
def kimi_k2_is_deepseek_v3(run):
    source = run.folders["deepseek_v3"]
    model = rlcore.load_pretrained(f.edited_copy(source, run.new_path(), {"model_type": "kimi_k2"}))
    rlcore.save_pretrained(model, saved := run.new_path())
    for folder in (source, saved):
        f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(folder)[0])


@checks.each([1.0, 0.878])
def a_yarn_field_that_only_vllm_reads_brings_one_warning(run, value):
    fields = {"rope_parameters": t.YARN | {"attn_factor": value}}
    folder = f.edited_copy(run.folders["mistral"], run.new_path(), fields)
    with f.rlcore_warnings() as notes:
        model, _ = (rlcore.load_pretrained(folder) for _ in range(2))
    assert ["attn_factor=0.878" in note and "vLLM" in note for note in notes] == [True] * (value != 1)
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(folder)[0])


@checks.add
def a_registered_family_names_its_own_tensors(run):
    folder = run.folders["phi3"]
    with mock.patch.dict(FAMILIES):
        del FAMILIES["phi3"]
        with pytest.raises(ValueError, match=r"'phi3' is not supported.*register_family"):
            rlcore.load_pretrained(folder)
        assert rlcore.register_family(Phi3) is Phi3
        model = rlcore.load_pretrained(folder)
        rlcore.save_pretrained(model, saved := run.new_path())
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(folder)[0])
    t.assert_matches(stored_in(saved), stored_in(folder), 0)


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    folders = {name: tiny(name) for name in ("mistral", "glm4_moe", "deepseek_v3", "gpt_oss", "phi3")}
    return checks.run(1, start, folders, tmp_path_factory.mktemp("folders"))


@pytest.mark.parametrize("check", checks)
def test_family_folders(outcomes, check):
    outcomes.assert_passed(check)


@pytest.mark.parametrize(
    ("family", "words"),
    [(dict, "subclass of rlcore.Family"), (Phi3(None), "subclass"), (rlcore.Family, "must set model_type")],
)
def test_only_a_named_subclass_can_be_registered(family, words):
    with pytest.raises(TypeError, match=words):
        rlcore.register_family(family)


def under_tp(folder, fused):
    rlcore.init_distributed(tp=2)
    for source in fused:
        model = rlcore.load_pretrained(source)
        f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(source)[0])
        doubled = scaled(stored_in(source), 2)
        rlcore.load_weights(model, doubled)
        t.assert_matches(dict(rlcore.export_weights(model)), doubled, 0)

    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder))
    model[0].module.decoder.layers[0].mlp.experts.local_experts[0].linear_fc2.bias.sequence_parallel = True
    loss = rlcore.LossPostProcessor(rlcore.NLLLoss())
    same_error(ValueError, "once too often", lambda: rlcore.megatron_forward_backward(model, f.BATCH, loss))


def test_tp_cuts_fused_tensors_and_refuses_an_experts_bias_that_would_be_summed_twice(tiny):
    run_ranks(2, under_tp, tiny("gpt_oss"), [tiny("phi3", num_key_value_heads=heads) for heads in (1, 2)])
