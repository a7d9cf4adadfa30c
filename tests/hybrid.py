"""Megatron's `HybridModel` (`MambaModel` in 0.16) as a user builds it, with the weights of a transformers model."""

import dataclasses
import functools
import importlib.metadata
import os
import re
from typing import NamedTuple

import pytest
import torch

import rlcore
from tests import tiny as t
from tests import trees
from tests.checks import Checks
from tests.ranks import same_error

IS_NEW = tuple(map(int, importlib.metadata.version("megatron-core").split(".")[:2])) >= (0, 21)
needs_hybrid_model = pytest.mark.skipif(not IS_NEW, reason="needs megatron-core 0.21")

VOCAB = 104
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)
SCORES = rlcore.LogprobsPostProcessor()
TREE = trees.random_tree(7, rows=8)
GROUP = trees.groups(1, 6, 40, 6)
CUTS = {
    "padded": (TREE, {"micro_batch_size": 3}),
    "packed": (TREE, {"max_tokens": 48, "share_prefixes": False}),
    "trees": (TREE, {"max_tokens": 96, "share_prefixes": True}),
    "carried": (GROUP, {"max_tokens": 32, "share_prefixes": True}),
}


def checkpoint(tiny, pattern):
    """Each layer of it is two of the pattern's."""
    sizes = {"vocab_size": VOCAB, "num_hidden_layers": pattern.count("*"), "sliding_window": None}
    return tiny("mixtral", num_local_experts=4, **sizes) if "E" in pattern else tiny("mistral", **sizes)


def start(layout):
    if "RLCORE_TEST_TE" in os.environ:
        from tests.te import stand_in

        stand_in.install()
    rlcore.init_distributed(**layout)


def make_config(pattern, **settings):
    from megatron.core import parallel_state
    from megatron.core.transformer import TransformerConfig

    tp = parallel_state.get_tensor_model_parallel_world_size()
    fields = {
        "num_layers": len(pattern.replace("|", "")),
        "hidden_size": 32,
        "ffn_hidden_size": 48,
        "num_attention_heads": 4,
        "num_query_groups": 2,
        "normalization": "RMSNorm",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "init_method_std": 0.15,
        "use_cpu_initialization": True,
        "pipeline_dtype": torch.float32,
        "tensor_model_parallel_size": tp,
        "sequence_parallel": tp > 1,
        "pipeline_model_parallel_size": parallel_state.get_pipeline_model_parallel_world_size(),
        "context_parallel_size": parallel_state.get_context_parallel_world_size(),
        "expert_model_parallel_size": parallel_state.get_expert_model_parallel_world_size(),
        "expert_tensor_parallel_size": 1,
    }
    if "E" in pattern:
        fields |= {"num_moe_experts": 4, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall"}
    return TransformerConfig(**fields | settings)


def stack_spec(config, layers):
    """`layers` is "te" for Megatron's own stack, "local" for its layers in torch, or "rlcore"."""
    if layers == "te":
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec  # in 0.21, hybrid_stack_spec

        return mamba_stack_spec

    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules

    config = dataclasses.replace(config, pipeline_model_parallel_size=1)
    block = rlcore.layer_spec(config) if layers == "rlcore" else get_gpt_decoder_block_spec(config, False, "RMSNorm")

    def half(*names):
        parts = {name: getattr(block.layer_specs[0].submodules, name) for name in names}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**parts))

    attention = half("input_layernorm", "self_attention", "self_attn_bda")
    mlp = half("pre_mlp_layernorm", "mlp", "mlp_bda")
    parts = HybridStackSubmodules(attention_layer=attention, mlp_layer=mlp, moe_layer=mlp, final_norm=block.layer_norm)
    return ModuleSpec(HybridStack, submodules=parts)


def build(pattern, config, spec, **options):
    from megatron.core import parallel_state

    if IS_NEW:
        from megatron.core.models.hybrid.hybrid_model import HybridModel

        if "hybrid_layer_config_list" not in options:
            options["hybrid_layer_pattern"] = pattern
    else:
        from megatron.core.models.mamba import MambaModel as HybridModel

        options["hybrid_override_pattern"] = pattern
    torch.manual_seed(0)
    ends = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
    }
    return HybridModel(config, spec, VOCAB, 256, position_embedding_type="rope", **ends, **options)


def own_parts(core, tensors):
    """This rank's part of transformers' weights, or of their gradients, under the hybrid model's names."""
    groups = core.pg_collection

    def cut(tensor, dim=0):
        return tensor.chunk(groups.tp.size(), dim)[groups.tp.rank()]

    def of_layer(index, name):
        def stored(key):
            return tensors[f"model.layers.{index // 2}.{key}"]

        if "norm" in name:
            return stored("post_attention_layernorm.weight" if index % 2 else "input_layernorm.weight")
        if "linear_qkv" in name:
            by_group = [stored(f"self_attn.{x}_proj.weight").unflatten(0, (2, -1)) for x in "qkv"]
            return cut(torch.cat(by_group, 1).flatten(0, 1))
        if "linear_proj" in name:
            return cut(stored("self_attn.o_proj.weight"), 1)
        if "router" in name:
            return stored("mlp.gate.weight")
        if "experts" in name:
            own = int(re.search(r"(?:experts\.|weight)(\d)", name)[1])
            expert = own + groups.ep.rank() * 4 // groups.ep.size()
            return stored(f"mlp.experts.{'gate_up' if 'fc1' in name else 'down'}_proj")[expert]
        gate, up, down = (stored(f"mlp.{x}_proj.weight") for x in ("gate", "up", "down"))
        return torch.cat([cut(gate), cut(up)]) if "fc1" in name else cut(down, 1)

    parts = {
        "embedding.word_embeddings.weight": cut(tensors["model.embed_tokens.weight"]),
        "decoder.final_norm.weight": tensors["model.norm.weight"],
        "output_layer.weight": cut(tensors["lm_head.weight"]),
    }
    for place, layer in enumerate(core.decoder.layers):
        for name, _ in layer.named_parameters():
            parts[f"decoder.layers.{place}.{name}"] = of_layer(layer.layer_number - 1, name)
    return {name: parts[name] for name, _ in core.named_parameters()}


def gradients(core):
    return {name: parameter.main_grad.clone() for name, parameter in core.named_parameters()}


class Case(NamedTuple):
    pattern: str
    layers: str
    ranks: int = 1
    layout: tuple = ()
    settings: tuple = ()


class Loaded(NamedTuple):
    model: list
    core: torch.nn.Module
    folder: str
    case: Case


def load(case, folder):
    stored = t.transformers_model(folder)
    config = make_config(case.pattern, layernorm_epsilon=stored.config.rms_norm_eps, **dict(case.settings))
    base = stored.config.rope_parameters["rope_theta"]
    core = build(case.pattern, config, stack_spec(config, case.layers), rotary_base=base)
    for name, value in own_parts(core, stored.state_dict()).items():
        core.get_parameter(name).data.copy_(value)
    return Loaded(rlcore.wrap_ddp([core], t.ddp_config()), core, folder, case)


def set_up(case, folder):
    start(dict(case.layout))
    return load(case, folder)


def checks_of(case):
    """The engine takes no CP, and the stand-in for Transformer Engine has no ring attention."""
    left_out = ()
    if "cp" in dict(case.layout):
        left_out = ("generation", "padded", "packed", "unasked") if case.layers == "te" else ("generation",)
    return Checks({name: check for name, check in checks.items() if not name.endswith(left_out)})


def each_check(cases):
    pairs = [(label, name) for label, case in cases.items() for name in checks_of(case)]
    return pytest.mark.parametrize(("label", "name"), pairs)


@functools.cache
def outcomes_of(case, tiny):
    return checks_of(case).run(case.ranks, set_up, case, checkpoint(tiny, case.pattern))


checks = Checks()


@checks.each(CUTS)
def logprobs_and_gradients(loaded, cut):
    batch, options = CUTS[cut]
    rows = t.own_rows(len(batch["input_ids"]))

    def call(processor):
        return rlcore.megatron_forward_backward(
            loaded.model, t.take(batch, rows), processor, routes=None, report=True, **options
        )

    if cut == "packed" and loaded.case.layers == "local":
        return same_error(ValueError, "DotProductAttention", lambda: call(SCORES))
    wanted = t.expected(loaded.folder, batch)
    stored = {name: x.grad for name, x in t.transformers_model(loaded.folder).named_parameters()}
    t.assert_matches({"logprobs": call(SCORES)["logprobs"]}, {"logprobs": wanted["tokens"]["logprobs"][rows]})
    t.zero_gradients(loaded.model)
    report = call(LOSS)["report"]
    t.assert_matches(gradients(loaded.core), own_parts(loaded.core, stored))
    assert report.why_not_fused is None
    assert (report.carried_tokens > 0) == (cut == "carried")
    if cut == "carried":
        assert report.why_not_shared is None and report.computed_tokens < report.tokens


@checks.add
def prefixes_are_shared_unasked(loaded):
    report = rlcore.megatron_forward_backward(loaded.model, GROUP, LOSS, max_tokens=128, routes=None, report=True)
    assert report["report"].why_not_shared is None
    assert report["report"].computed_tokens < report["report"].tokens / 2


@checks.add
def routes_have_one_entry_for_each_moe_layer(loaded):
    def score(batch, **options):
        return rlcore.megatron_forward_backward(loaded.model, batch, SCORES, **CUTS["trees"][1], **options)

    if "E" not in loaded.case.pattern:
        return same_error(ValueError, "is dense", lambda: score(GROUP, record_routes=True))
    recorded = score(GROUP, record_routes=True)
    logits = t.transformers_model(loaded.folder)(GROUP["input_ids"], output_router_logits=True).router_logits
    wanted = torch.stack(logits, 1).topk(2).indices.unflatten(0, GROUP["input_ids"].shape)
    assert torch.equal(recorded["routed_experts"][:, :-1].sort().values.long(), wanted[:, :-1].sort().values)

    # Other routes are followed, also with an entry for each of the pattern's layers.
    others = (wanted + 1) % 4
    for routes in (others, torch.stack([wanted, others], 3).flatten(2, 3)):
        replayed = score(GROUP | {"routed_experts": routes}, record_routes=True)["routed_experts"]
        assert torch.equal(replayed[:, :-1].sort().values.long(), others[:, :-1].sort().values)


@checks.add
def generation(loaded):
    engine = rlcore.MegatronGeneration(loaded.model, max_new_tokens=4, stop_token_ids=[], seed=3)
    for rollout in engine.generate([[5, 6, 7, 8, 9], [3, 4]], n=2):
        ids = torch.tensor([rollout.prompt_ids + rollout.token_ids])
        wanted = t.transformers_model(loaded.folder)(ids).logits[0, -5:-1].log_softmax(1)[range(4), ids[0, -4:]]
        t.assert_matches({"logprobs": rollout.logprobs}, {"logprobs": wanted})


@checks.add
def what_needs_hugging_faces_names_is_refused(loaded):
    same_error(ValueError, "(Hybrid|Mamba)Model", lambda: list(rlcore.export_weights(loaded.model)))
    same_error(ValueError, "(Hybrid|Mamba)Model", lambda: rlcore.load_weights(loaded.model, []))
    same_error(ValueError, "(Hybrid|Mamba)Model", lambda: rlcore.add_lora([loaded.core], rank=2, alpha=2))


def resume(case, folder, path):
    """A step after a checkpoint, and after offloading, repeats the step without them."""
    loaded = set_up(case, folder)
    optimizer = rlcore.make_optimizer(loaded.model, lr=1e-2)

    def step():
        rlcore.megatron_forward_backward(loaded.model, GROUP, LOSS, max_tokens=128, share_prefixes=True, routes=None)
        rlcore.optimizer_step(loaded.model, optimizer)
        return {name: x.detach().clone() for name, x in loaded.core.named_parameters()}

    first = step()
    rlcore.save_checkpoint(path, 1, loaded.model, optimizer)
    second = step()
    assert not any(torch.equal(first[name], second[name]) for name in first)
    rlcore.load_checkpoint(path, loaded.model, optimizer)
    rlcore.offload_after_refit(loaded.model, optimizer)
    rlcore.prepare_for_training(loaded.model, optimizer)
    t.assert_matches(step(), second, 0)
    same_error(ValueError, "load_pretrained", lambda: rlcore.save_pretrained(loaded.model, f"{path}-hf"))
