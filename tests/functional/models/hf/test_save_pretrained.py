"""A saved folder behaves in transformers as the model did, and export never guesses."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import rlcore
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks
from tests.ranks import same_error

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
# name: the source, the arguments, the head's bias when it is saved, and the class that is saved
SAVES = {
    "top_k": ("qwen3_moe", {"moe_router_topk": 3, "moe_router_pre_softmax": True}, None, "Qwen3MoeForCausalLM"),
    "epsilon_and_depth": ("qwen3", {"layernorm_epsilon": 0.1, "num_layers": 2}, None, "Qwen3ForCausalLM"),
    "neutral": ("qwen3", {"softmax_scale": 0.25, "hidden_dropout": 0.1}, None, "Qwen3ForCausalLM"),
    "untied_by_the_file": ("untied", {}, None, "LlamaForCausalLM"),
    "policy_from_a_classifier": ("classifier", {}, None, "LlamaForCausalLM"),
    "new_critic": ("no_architectures", {"head": "value"}, 0.5, "Llama" + TOKEN),
    "reward_model": ("classifier", {"head": "value"}, 0.0, "Llama" + SEQUENCE),
    "reward_model_with_a_trained_bias": ("classifier", {"head": "value"}, 0.5, "Llama" + TOKEN),
}
OTHER_FILES = ("spiece.model", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "o200k.tiktoken")
CHAT = [{"role": "user", "content": "a b"}]


@pytest.fixture(scope="module")
def sources(tiny, tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GenerationConfig, PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("sources")
    classifier = {"architectures": ["Llama" + SEQUENCE], "id2label": {"0": "reward"}, "label2id": {"reward": 0}}
    found = {family: tiny(family) for family in ("llama", "qwen3", "qwen3_moe")}
    for name, fields, tensors in (
        ("untied", {}, lambda x: x | {"lm_head.weight": -x["model.embed_tokens.weight"]}),
        ("classifier", classifier, lambda x: x | {"score.weight": torch.linspace(-1, 1, 32)[None]}),
        ("no_architectures", {"architectures": None, "problem_type": "single_label_classification"}, None),
        ("with_tokenizer", {}, None),
    ):
        found[name] = f.edited_copy(tiny(), root / name, fields, tensors)

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1, "?": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?")
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "<tool> {{ messages[0].content }}"}
    tokenizer.save_pretrained(found["with_tokenizer"])
    GenerationConfig(do_sample=True, top_k=7).save_pretrained(found["with_tokenizer"])
    return found


checks = Checks()


def start(sources, out):
    rlcore.init_distributed(pp=2)
    return SimpleNamespace(sources=sources, out=out, rank=dist.get_rank())


@checks.each(SAVES)
def save(run, name):
    source, arguments, bias, _ = SAVES[name]
    model = rlcore.load_pretrained(run.sources[source], **arguments)
    if bias is not None and model[0].post_process:
        model[0].output_layer.bias.data.fill_(bias)
    with f.rlcore_warnings() as warnings:
        rlcore.save_pretrained(model, run.out / name)
    head = arguments.get("head", "lm")
    scores = f.scores_in_rlcore(model, head)
    f.assert_close(f.scores_in_rlcore(rlcore.load_pretrained(run.out / name, head=head), head), scores)
    if run.rank == 0:
        assert [TOKEN in warning for warning in warnings] == [True] * ("trained_bias" in name)
        torch.save(scores, run.out / f"{name}.pt")


@checks.add
def a_reward_model_that_trains_with_a_frozen_bias_keeps_its_class(run):
    model = rlcore.load_pretrained(run.sources["classifier"], head="value")
    if model[0].post_process:
        model[0].output_layer.bias.requires_grad_(False)
    model = rlcore.wrap_ddp(model)
    optimizer, before = t.make_optimizer(model), f.scores_in_rlcore(model, "value")
    batch = f.BATCH | {"returns": torch.ones(2, 9)}
    rlcore.megatron_forward_backward(model, batch, rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None)))
    optimizer.step()
    assert not torch.allclose(f.scores_in_rlcore(model, "value"), before)
    rlcore.save_pretrained(model, run.out / "frozen")
    assert f.read_config(run.out / "frozen")["architectures"] == ["Llama" + SEQUENCE]


UNSAVABLE = {
    "softmax_scale": {"softmax_scale": 1.0},
    "rotary_interleaved": {"rotary_interleaved": True},
    "no_rope_freq": {"no_rope_freq": 2},
    "qk_layernorm": {"qk_layernorm": False},
    "activation_func": {"activation_func": torch.nn.functional.gelu},
    "moe_router_score_function": {"moe_router_score_function": "sigmoid"},
    "moe_router_enable_expert_bias": {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    "moe_router_topk_scaling_factor": {"moe_router_topk_scaling_factor": 2.5},
    "moe_expert_capacity_factor": {"moe_expert_capacity_factor": 1.0},
    "moe_router_load_balancing_type": {"moe_router_load_balancing_type": "sinkhorn"},
}


def assert_not_saved(run, pattern, model):
    same_error(ValueError, pattern, lambda: rlcore.save_pretrained(model, run.out / "refused"))
    assert not (run.out / "refused").exists()


@checks.each(UNSAVABLE)
def an_override_without_a_counterpart_is_not_saved(run, name):
    assert_not_saved(run, f"{name}=", rlcore.load_pretrained(run.sources["qwen3_moe"], **UNSAVABLE[name]))


@checks.add
def a_router_that_was_changed_on_the_last_stage_is_not_saved(run):
    (model,) = rlcore.load_pretrained(run.sources["qwen3_moe"])
    if model.post_process:
        model.decoder.layers[0].mlp.router.topk = 3
    assert_not_saved(run, "rank 1: moe_router_topk was changed", model)


@checks.add
def a_model_that_lost_a_layer_or_stretched_its_positions_is_not_saved(run):
    (model,) = rlcore.load_pretrained(run.sources["llama"])
    model.rotary_pos_emb.seq_len_interpolation_factor = 4
    assert_not_saved(run, "seq_len_interpolation_factor was changed", model)
    model.rotary_pos_emb.seq_len_interpolation_factor = None
    model.decoder.layers.pop(1)
    assert_not_saved(run, "num_layers was changed", model)


@checks.add
def a_bad_argument_on_one_rank_raises_on_both(run):
    model = rlcore.load_pretrained(run.sources["llama"])
    same_error(TypeError, "rank 1: path", lambda: rlcore.save_pretrained(model, [run.out, None][run.rank]))
    same_error(TypeError, "rank 1: model", lambda: rlcore.save_pretrained([model, None][run.rank], run.out))
    same_error(TypeError, "rank 1: model", lambda: rlcore.export_weights([model, None][run.rank]))


@checks.add
def ranks_that_pass_different_models_are_refused(run):
    models = [rlcore.load_pretrained(run.sources["llama"], num_layers=layers) for layers in (2, 4)]
    same_error(ValueError, "num_layers is .* on rank 0, but", lambda: rlcore.export_weights(models[run.rank]))


@checks.add
def stages_may_recompute_differently(run):
    settings = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1 + run.rank}
    (model,) = rlcore.load_pretrained(run.sources["llama"], **settings)
    assert model.config.recompute_num_layers == 1 + run.rank


@checks.add
def a_refusal_while_one_stage_is_built_raises_on_both(run):
    """Only the first stage has a layer here."""
    layout = {"pipeline_model_parallel_layout": "Etttt|L", "window_size": (4, 4)}
    same_error(ValueError, "rank 0: .*window_size", lambda: rlcore.load_pretrained(run.sources["qwen3_moe"], **layout))


@checks.add
def the_tokenizer_outlives_its_folder(run):
    source = f.edited_copy(run.sources["with_tokenizer"], run.out / f"temporary{run.rank}")
    model = rlcore.load_pretrained(source)
    shutil.rmtree(source)
    rlcore.save_pretrained(model, run.out / "with_tokenizer")


@checks.add
def every_kind_of_tokenizer_file_is_copied_and_later_replaced(run):
    source, out = f.edited_copy(run.sources["with_tokenizer"], run.out / f"files{run.rank}"), run.out / "replaced"
    (source / "tokenizer_config.json").write_text(json.dumps({"auto_map": {"AutoTokenizer": ["own.Own", None]}}))
    for name in (*OTHER_FILES, "own.py", "optimizer.pt"):
        (source / name).write_text(name)
    rlcore.save_pretrained(rlcore.load_pretrained(source), out)
    assert all((out / name).read_text() == name for name in (*OTHER_FILES, "own.py"))
    assert not (out / "optimizer.pt").exists()

    (out / "special_tokens_map.json").write_text("{}")  # the user's own
    with f.rlcore_warnings() as warnings:
        rlcore.save_pretrained(rlcore.load_pretrained(run.sources["with_tokenizer"]), out)
    assert [name for name in (*OTHER_FILES, "special_tokens_map.json") if (out / name).exists()] == [
        "special_tokens_map.json"
    ]
    assert run.rank or ["special_tokens_map.json" in warning for warning in warnings] == [True]


def own_model(**settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import TransformerConfig

    llama = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2}
    layout = {"pipeline_model_parallel_size": 2, "pipeline_dtype": torch.float32, "use_cpu_initialization": True}
    positions = settings.pop("position_embedding_type", "rope")
    config = TransformerConfig(**llama | sizes | layout | settings)
    stage = {"pre_process": dist.get_rank() == 0, "post_process": dist.get_rank() == 1}
    return GPTModel(config, rlcore.layer_spec(config), t.VOCAB, 16, position_embedding_type=positions, **stage)


UNEXPORTABLE = {
    "attention_output_gate": {"attention_output_gate": True},
    "gated_linear_unit": {"gated_linear_unit": False},
    "rotary_interleaved": {"rotary_interleaved": True},
    "expert_bias": {"num_moe_experts": 4, **UNSAVABLE["moe_router_enable_expert_bias"]},
    "shared_experts": {"num_moe_experts": 4, "moe_shared_expert_intermediate_size": 8},
    "router.bias": {"num_moe_experts": 4, "add_bias_linear": True},
    "input_layernorm.bias": {"normalization": "LayerNorm"},
    "position_embeddings": {"position_embedding_type": "learned_absolute"},
}


@checks.each(UNEXPORTABLE)
def an_own_model_is_refused_by_name(_, name):
    model = own_model(**UNEXPORTABLE[name])
    same_error(ValueError, name, lambda: rlcore.export_weights(model))


@checks.add
def zero_centred_norms_are_refused(_):
    model = own_model()
    model.config.layernorm_zero_centered_gamma = True  # only Transformer Engine could build them
    same_error(ValueError, "layernorm_zero_centered_gamma", lambda: rlcore.export_weights(model))


@checks.add
def a_head_of_another_size_is_refused(_):
    model = own_model()
    if model.post_process:
        model.output_layer = torch.nn.Linear(32, 3, bias=False)
    same_error(ValueError, "rank 1: 'lm_head.weight' would have 3 rows", lambda: rlcore.export_weights(model))


@checks.add
def an_own_buffer_is_left_out_with_a_warning(_):
    model = own_model()
    model.decoder.register_buffer("scale", torch.ones(1))
    with pytest.warns(UserWarning, match="left out: TransformerBlock.scale$"):
        assert len(dict(rlcore.export_weights(model))) == 3 + 2 * 9


@pytest.fixture(scope="module")
def saved(sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("saved")
    return SimpleNamespace(out=out, outcomes=checks.run(2, start, sources, out))


@pytest.mark.parametrize("check", checks)
def test_on_the_ranks(saved, check):
    saved.outcomes.assert_passed(check)


@pytest.mark.parametrize("name", SAVES)
def test_transformers_computes_what_the_model_did(saved, name):
    (architecture,) = f.read_config(saved.out / name)["architectures"]
    assert architecture == SAVES[name][-1]
    scores, misfits = f.scores_in_transformers(saved.out / name, architecture[architecture.index("For") :])
    assert not misfits
    f.assert_close(torch.load(saved.out / f"{name}.pt"), scores)


def test_the_config_tells_of_the_head(saved):
    assert f.read_config(saved.out / "untied_by_the_file")["tie_word_embeddings"] is False
    assert f.read_config(saved.out / "reward_model")["id2label"] == {"0": "reward"}


def test_the_tokenizer_and_the_generation_config_behave_as_before(saved):
    from transformers import AutoTokenizer, GenerationConfig

    folder = saved.out / "with_tokenizer"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.apply_chat_template(CHAT)["input_ids"] == [0, 1]
    assert tokenizer.apply_chat_template(CHAT, chat_template="tool_use")["input_ids"] == [3, 0, 1]
    assert GenerationConfig.from_pretrained(folder).top_k == 7
