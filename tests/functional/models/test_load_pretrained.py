"""`load_pretrained` computes what transformers does from the same folder, or says why not."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import rlcore
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import run_ranks, same_error

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
SCORE = {"score.weight": torch.linspace(-1, 1, 32)[None]}
BIAS = {"score.bias": torch.tensor([0.5])}
ONE_LABEL = {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
OLD_ROPE = {"rope_parameters": None, "rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}


def case(family, fields=None, tensors=None, *, kind="ForCausalLM", warning=None, built=None):
    """`built` are the settings of the original, and `fields` and `tensors` what is changed in its files."""
    return SimpleNamespace(family=family, fields=fields, tensors=tensors, kind=kind, warning=warning, built=built or {})


def classifier(kind, tensors, fields=None, **options):
    fields = ONE_LABEL | {"architectures": ["Llama" + kind]} | (fields or {})
    return case("llama", fields, lambda x: x | tensors, kind=kind, **options)


def only_lm_head(tensors):
    return {LM_HEAD if name == EMBEDDING else name: x for name, x in tensors.items()}


CASES = {
    "tied_with_another_lm_head": case("llama", {}, lambda x: x | {LM_HEAD: -x[EMBEDDING]}, warning="tie_word_embed"),
    "tied_with_an_equal_lm_head": case("llama", {}, lambda x: x | {LM_HEAD: x[EMBEDDING].clone()}),
    "tied_with_only_an_lm_head": case("qwen3", {}, only_lm_head),
    "saved_without_a_head": case("qwen3", {}, lambda x: {name.removeprefix("model."): x[name] for name in x}),
    "an_unused_bias": case("llama", {}, lambda x: x | {"lm_head.bias": torch.ones(t.VOCAB)}, warning="lm_head.bias"),
    "old_rope_buffers": case("llama", {}, lambda x: x | {"model.rotary_emb.inv_freq": torch.ones(4)}),
    "fewer_layers_than_stored": case("llama", {"num_hidden_layers": 2}, warning="model.layers.2.input_layernorm"),
    "old_rope_fields": case("qwen2", OLD_ROPE),
    "original_length_outside_rope": case("llama", {"original_max_position_embeddings": 8}),
    "epsilon_and_swish": case("qwen3", {"rms_norm_eps": 0.05, "hidden_act": "swish", "attention_dropout": 0.5}),
    "idle_fields": case("qwen2", {"is_causal": True, "per_layer_config": {}, "sliding_window": 2, "pad_token_id": 3}),
    "a_window_in_llama": case("llama", {"sliding_window": 64, "attention_dropout": None}, warning="sliding_window"),
    "code_of_its_own": case("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, warning="auto_map"),
    "routing": case("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
    "sparse_step": case("qwen3_moe", built={"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "no_experts": case("qwen3_moe", built={"num_experts": 0}),
    "stacked_experts": case("qwen3_moe"),
    "a_single_file_beside_an_index": case("qwen2"),
    "weights_that_the_config_names": case("llama", {"transformers_weights": "other.safetensors"}),
    "sequence_classifier": classifier("ForSequenceClassification", SCORE),
    "token_classifier": classifier("ForTokenClassification", SCORE | BIAS),
    "token_classifier_without_bias": classifier("ForTokenClassification", SCORE, {"token_classification_bias": False}),
}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    from transformers import AutoModelForCausalLM

    root = tmp_path_factory.mktemp("checkpoints")
    found = {
        name: f.edited_copy(tiny(case.family, **case.built), root / name, case.fields, case.tensors)
        for name, case in CASES.items()
    }
    stacked = found["stacked_experts"]
    AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe")).save_pretrained(stacked, save_original_format=False)
    assert "model.layers.2.mlp.experts.gate_up_proj" in load_file(stacked / "model.safetensors")

    for name in ("a_single_file_beside_an_index", "weights_that_the_config_names"):
        other = {key: -x for key, x in load_file(found[name] / "model.safetensors").items()}
        save_file(other, found[name] / "other.safetensors", {"format": "pt"})
        index = {"metadata": {}, "weight_map": dict.fromkeys(other, "other.safetensors")}
        (found[name] / "model.safetensors.index.json").write_text(json.dumps(index))
    return found


def score_all(folders, layout):
    rlcore.init_distributed(**layout)
    results = {}
    for name, folder in folders.items():
        head = "lm" if CASES[name].kind == "ForCausalLM" else "value"
        dense = {} if f.read_config(folder).get("num_local_experts") else {"expert_model_parallel_size": 1}
        with f.rlcore_warnings() as warnings:
            model = rlcore.load_pretrained(folder, head=head, **dense)
        tied = model[0].share_embeddings_and_output_weights
        results[name] = SimpleNamespace(scores=f.scores_in_rlcore(model, head), warnings=warnings, tied=tied)
    return results


LAYOUTS = [pytest.param({"tp": 2, "ep": 2}, id="tp2-ep2"), pytest.param({"pp": 2}, id="pp2", marks=pytest.mark.slow)]


@pytest.fixture(scope="module", params=LAYOUTS)
def ranks(request, folders):
    return run_ranks(2, score_all, folders, request.param)


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_scores_as_in_transformers(ranks, folders, name):
    case = CASES[name]
    wanted, _ = f.scores_in_transformers(folders[name], case.kind)
    for result in (rank[name] for rank in ranks):
        f.assert_close(result.scores, wanted)
        assert [case.warning in warning for warning in result.warnings] == ([True] if case.warning else [])


def test_equal_tensors_stay_tied(ranks):
    assert [ranks[0][f"tied_with_{kind}_lm_head"].tied for kind in ("another", "an_equal", "only_an")] == [0, 1, 1]


def embedding_gradient(folder):
    rlcore.init_distributed()
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder))
    rlcore.megatron_forward_backward(model, f.BATCH, rlcore.LossPostProcessor(rlcore.NLLLoss()))
    return t.whole_gradients(model)[EMBEDDING]


def test_only_the_gradient_of_the_pad_token_differs_from_transformers(tiny, tmp_path):
    ids = f.BATCH["input_ids"]
    pad = int(ids[0, 2])
    folder = f.edited_copy(tiny("qwen2"), tmp_path / "padded", {"pad_token_id": pad})
    model = t.transformers_model(str(folder))
    model(ids, labels=ids).loss.backward()
    (gradient,) = run_ranks(1, embedding_gradient, folder)
    differs = (gradient - model.model.embed_tokens.weight.grad).abs().amax(1) > 1e-5
    assert differs.nonzero().flatten().tolist() == [pad]


refusals = Checks()


def start(folders, scratch):
    """Layouts are refused first, since groups are set up only once."""
    rank = dist.get_rank()
    for kind, pattern, arguments in (
        (ValueError, "tp is 1 on rank 0, but 2 on rank 1", {"tp": 1 + rank}),
        (ValueError, "vpp is .* on rank 0, but", {"pp": 2, "vpp": 1 + rank}),
        (ValueError, "rank 1: .* does not divide", {"cp": 1 + 2 * rank}),
        (ValueError, "rank 0: timeout", {"timeout": rank}),
        (TypeError, "rank 1: seed", {"seed": [0, None][rank]}),
    ):
        same_error(kind, pattern, lambda arguments=arguments: rlcore.init_distributed(**arguments))
    rlcore.init_distributed(tp=2, ep=2, vpp=[None, 1][rank])

    def copy(family, fields=None, tensors=None):
        shutil.rmtree(scratch / str(rank), ignore_errors=True)
        return f.edited_copy(folders[family], scratch / str(rank), fields, tensors)

    return SimpleNamespace(copy=copy, rank=rank)


def assert_refused(pattern, folder, **arguments):
    same_error(ValueError, pattern, lambda: rlcore.load_pretrained(folder, **arguments))


DENSE = {"expert_model_parallel_size": 1}
# What the error says: rank 1's arguments, config fields and tensors
DISAGREEMENTS = {
    "dtype": ({"dtype": torch.bfloat16}, {}, None),
    "head": ({"head": "value"}, {}, None),
    "moe_router_topk": ({"moe_router_topk": 3}, {}, None),
    "sequence_parallel": ({"sequence_parallel": False}, {}, None),
    "activation_func": ({"activation_func": torch.nn.functional.gelu}, {}, None),
    "recompute_granularity": ({"recompute_granularity": "selective"}, {}, None),
    "layernorm_epsilon": ({}, {"rms_norm_eps": 0.1}, None),
    "rope_parameters": ({}, OLD_ROPE, None),
    "the checkpoint's weights": ({}, {}, lambda tensors: {name: 2 * x for name, x in tensors.items()}),
}


@refusals.each(DISAGREEMENTS)
def ranks_that_disagree_are_refused(run, name):
    arguments, fields, tensors = DISAGREEMENTS[name] if run.rank else ({}, {}, None)
    assert_refused(f"{name} is .* on rank 0, but", run.copy("qwen3_moe", fields, tensors), **arguments)


@refusals.add
def paths_spellings_and_callbacks_may_differ(run):
    arguments = {"dtype": "auto", "moe_router_topk": 2, "qk_clip": False, "grad_scale_func": lambda loss: loss}
    folder = run.copy("qwen3_moe", {"_name_or_path": f"/node{run.rank}"})
    with f.rlcore_warnings() as warnings:
        rlcore.load_pretrained(folder, **(arguments if run.rank else {}))
    assert warnings == []


@refusals.add
def a_dense_model_takes_no_ep(run):
    assert_refused("ep = 2 .* is dense", run.copy("llama"))


@refusals.add
def an_override_cannot_change_the_layout(run):
    assert_refused("pipeline_model_parallel_size=2, but", run.copy("qwen3_moe"), pipeline_model_parallel_size=2)


@refusals.add
def one_normalised_expert_is_refused(run):
    assert_refused("norm_topk_prob", run.copy("qwen3_moe", {"num_experts_per_tok": 1}))


@refusals.add
def a_classifier_with_two_labels_is_no_value_model(run):
    folder = run.copy("llama", {}, lambda x: x | {"score.weight": torch.ones(2, 32)})
    assert_refused("num_labels=2", folder, head="value", **DENSE)


@refusals.add
def an_untied_classifier_is_no_language_model(run):
    assert_refused("pass head='value'", run.copy("llama", {"tie_word_embeddings": False}, lambda x: x | SCORE), **DENSE)


@refusals.add
def integer_weights_are_refused(run):
    folder = run.copy("llama", {}, lambda x: x | {EMBEDDING: x[EMBEDDING].to(torch.int8)})
    assert_refused("torch.int8; quantized", folder, **DENSE)


@refusals.add
def the_bias_of_a_sequence_classifier_that_0_1_0_saved_is_kept(run):
    folder = run.copy("llama", {"architectures": ["LlamaForSequenceClassification"]}, lambda x: x | SCORE | BIAS)
    with pytest.warns(UserWarning, match="score.bias .* transformers ignores"):
        (model,) = rlcore.load_pretrained(folder, head="value", **DENSE)
    assert model.output_layer.bias.item() == 0.5


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    folders = {family: tiny(family) for family in ("llama", "qwen3_moe")}
    return refusals.run(2, start, folders, tmp_path_factory.mktemp("copies"))


@pytest.mark.parametrize("check", refusals)
def test_refusal(outcomes, check):
    outcomes.assert_passed(check)


def loaded_dtypes(folders):
    rlcore.init_distributed()
    return [next(rlcore.load_pretrained(folder, dtype="auto")[0].parameters()).dtype for folder in folders]


def test_auto_takes_the_checkpoints_dtype(tiny, tmp_path):
    folders = []
    for stated in ({"dtype": "bfloat16"}, {"torch_dtype": "float16"}, {}):
        folder = shutil.copytree(tiny(), tmp_path / str(len(folders)))
        config = json.loads((folder / "config.json").read_text())
        del config["dtype"]
        (folder / "config.json").write_text(json.dumps(config | stated))
        folders.append(folder)
    assert run_ranks(1, loaded_dtypes, folders) == [[torch.bfloat16, torch.float16, torch.float32]]
