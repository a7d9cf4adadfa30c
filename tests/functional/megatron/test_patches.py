"""What rlcore changes inside Megatron: each workaround is needed by just the versions that get it."""

import contextlib
import math
import re
import sys
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import _megatron
from rlcore._megatron import _versions, build, state, step  # noqa: F401 (importing lists their patches)
from rlcore._megatron.step import _head
from tests import tiny as t
from tests.launch import ROOT
from tests.ranks import run_ranks

BATCH = t.make_batch([13, 5, 9])


def test_every_patch_is_in_the_manual_with_its_versions_and_a_test():
    page = (ROOT / "docs/architecture.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| .+ \| (All|Before [\d.]+) \| (`test_.+`) \|$", page, re.MULTILINE)
    versions = {
        name: "All" if fixed_in is None else "Before {}.{}".format(*fixed_in)
        for name, fixed_in in _versions.PATCHES.items()
    }
    assert {name: listed for name, listed, _ in rows} == versions
    sources = [path.read_text() for path in (ROOT / "tests").rglob("test_*.py")]
    for selection in (found for _, _, cell in rows for found in re.findall("`(.+?)`", cell)):
        test, *words = selection.split(" and ")
        homes = [source for source in sources if f"def {test}(" in source]
        assert len(homes) == 1, f"{len(homes)} files define {test}"
        assert all(word in homes[0] for word in words), f"{selection} selects no case"


def is_needed(name):
    return _versions.installed_version() < _versions.PATCHES[name]


def load_with_version(folder, minor):
    from megatron.core import package_info

    package_info.MINOR = minor
    _versions.installed_version.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rlcore.init_distributed()
        rlcore.load_pretrained(folder)
        rlcore.load_pretrained(folder)
    return [str(warning.message) for warning in caught if "rlcore was tested" in str(warning.message)]


def test_a_newer_megatron_gets_one_warning(tiny):
    ((message,),) = run_ranks(1, load_with_version, tiny(), 99)
    assert message.startswith("megatron-core 0.99.")
    assert run_ranks(1, load_with_version, tiny(), 20) == [[]]


def check_router_gemm():
    from megatron.core.transformer.moe import moe_utils

    assert hasattr(moe_utils, "te_general_gemm") != is_needed("define_router_gemm")
    _megatron.define_router_gemm()
    assert moe_utils.te_general_gemm is None


def test_the_router_gemm_is_defined_where_missing():
    run_ranks(1, check_router_gemm)


def offloading_config_outside_cpu_mode():
    from megatron.core.optimizer import OptimizerConfig

    _megatron.allow_optimizer_config_without_te()
    settings = ("use_distributed_optimizer", "use_precision_aware_optimizer", "optimizer_cpu_offload")
    return OptimizerConfig(**dict.fromkeys(settings, True)).optimizer_cpu_offload


def test_an_offloading_config_needs_no_transformer_engine():
    assert run_ranks(1, offloading_config_outside_cpu_mode) == [True]


def check_expert_bias_mask(folder):
    rlcore.init_distributed()
    settings = {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"}
    (model,) = rlcore.load_pretrained(folder, **settings)
    router, needed = model.decoder.layers[-1].mlp.router, is_needed("reshape_expert_bias_mask")

    def count():
        router.local_tokens_per_expert.zero_()
        router._apply_expert_bias(torch.eye(3, 4).bool(), padding_mask=torch.tensor([False, True, False]))
        return router.local_tokens_per_expert.tolist()

    with pytest.raises(RuntimeError, match="size") if needed else contextlib.nullcontext():
        count()
    with contextlib.ExitStack() as undo:
        step.reshape_expert_bias_mask(router, undo)
        assert ("_apply_expert_bias" in vars(router)) == needed
        assert count() == [1, 0, 1, 0]


def test_the_expert_bias_mask_is_reshaped_only_where_needed(tiny):
    run_ranks(1, check_expert_bias_mask, tiny("qwen3_moe"))


def check_output_processor(folder):
    import inspect

    rlcore.init_distributed()
    (model,) = rlcore.load_pretrained(folder)
    seen = []
    model.register_forward_pre_hook(lambda _, __, kwargs: seen.append(kwargs.get("output_processor")), with_kwargs=True)
    rlcore.megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor(), micro_batch_size=3)
    exists = "output_processor" in inspect.signature(model.forward).parameters
    assert seen == [_head._defer_head if exists else None]


def test_the_official_seam_is_used_where_it_exists(tiny):
    run_ranks(1, check_output_processor, tiny())


class BothWays:
    """Differentiates the same logprobs through the fused head and through the logits."""

    fused_head = True

    def token_outputs(self, output, microbatch):
        fused = output.logprobs(microbatch.targets, mask=microbatch.mask)
        plain = rlcore.token_logprobs(output.logits, microbatch.targets, mask=microbatch.mask, shard=output.shard)
        return {"logprobs": (fused.logprobs + plain.logprobs) / 2}

    def loss(self, outputs, batch, totals):
        return rlcore.NLLLoss()(rlcore.Scores(**outputs), batch, totals)


def check_accumulation_fusion(folder, wanted):
    from megatron.core.tensor_parallel import layers

    def add_weight_gradient(inputs, grad_output, main_grad):
        main_grad.addmm_(grad_output.T, inputs)

    rlcore.init_distributed()
    # apex's one kernel, in plain torch
    layers.fused_weight_gradient_mlp_cuda = types.SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
    layers._grad_accum_fusion_available = True
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, gradient_accumulation_fusion=True))
    for processor in (rlcore.LossPostProcessor(rlcore.NLLLoss(), fused_head=False), BothWays()):
        t.zero_gradients(model)
        rlcore.megatron_forward_backward(model, BATCH, processor)
        t.assert_matches(t.whole_gradients(model), wanted)


def test_the_fused_heads_gradient_survives_accumulation_fusion(tiny):
    folder = tiny("qwen2")  # untied
    run_ranks(1, check_accumulation_fusion, folder, t.expected(folder, BATCH, rlcore.NLLLoss())["gradients"])


def score_in_own_groups(folder):
    from megatron.core import parallel_state, tensor_parallel

    rlcore.run_megatron_on_cpu()
    rlcore.run_megatron_on_cpu()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return rlcore.megatron_forward_backward(rlcore.load_pretrained(folder), BATCH, rlcore.LogprobsPostProcessor())


def test_a_framework_turns_on_cpu_mode_itself(tiny):
    scores, _ = run_ranks(2, score_in_own_groups, tiny())
    t.assert_matches(scores, {"logprobs": t.expected(tiny(), BATCH)["tokens"]["logprobs"]})


def train_own_experts():
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    rlcore.run_megatron_on_cpu()
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "num_moe_experts": 4}
    config = TransformerConfig(**sizes, use_cpu_initialization=True, add_bias_linear=False)
    model = GPTModel(config, get_gpt_layer_local_spec(num_experts=4), vocab_size=t.VOCAB, max_sequence_length=16)
    return rlcore.megatron_forward_backward(model, BATCH, rlcore.LossPostProcessor(rlcore.NLLLoss()))["loss"]


def test_cpu_mode_runs_experts_of_megatrons_own_spec():
    assert run_ranks(1, train_own_experts) == [pytest.approx(math.log(t.VOCAB), abs=0.1)]


def linear_autograd_calls(folder):
    """How often Megatron's autograd function multiplies while decoding, and then while scoring."""
    from megatron.core.tensor_parallel.layers import LinearWithGradAccumulationAndAsyncCommunication as Linear

    rlcore.init_distributed(tp=dist.get_world_size())
    model = rlcore.load_pretrained(folder)
    model[0].output_layer.register_forward_hook(lambda *_: None)  # so that it runs, and keeps its forward
    with mock.patch.object(Linear, "apply", wraps=Linear.apply) as apply:
        rlcore.MegatronGeneration(model, max_new_tokens=2).generate([[1, 2, 3]])
        decoding = apply.call_count
        rlcore.megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor())
    return decoding, apply.call_count - decoding


@pytest.mark.parametrize("tp", [1, 2])
def test_decoding_multiplies_without_megatrons_autograd_function(tiny, tp):
    for decoding, scoring in run_ranks(tp, linear_autograd_calls, tiny()):
        assert decoding == 0 < scoring


def draw_again_from_a_tracked_generator(folder, scratch):
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    rlcore.init_distributed()
    model, tracker = rlcore.wrap_ddp(rlcore.load_pretrained(folder)), get_cuda_rng_tracker()
    optimizer = rlcore.make_optimizer(model, lr=1e-2)
    generator = torch.Generator().manual_seed(1)
    tracker.set_states(tracker.get_states() | {"graphed": generator})
    rlcore.save_checkpoint(scratch, 1, model, optimizer)
    wanted = torch.rand(4, generator=generator)
    rlcore.load_checkpoint(scratch, model, optimizer)
    assert tracker.get_states()["graphed"] is generator, "a CUDA graph would go on drawing from the old one"
    assert torch.rand(4, generator=generator).equal(wanted)


def test_a_tracked_generator_is_restored_in_place(tiny, tmp_path):
    run_ranks(1, draw_again_from_a_tracked_generator, tiny(), tmp_path)


def patches_of_a_plain_call(folder):
    rlcore.init_distributed()
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder))
    entered = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("rlcore._megatron"):
            entered.add(frame.f_code.co_name)

    sys.setprofile(note)
    rlcore.megatron_forward_backward(model, BATCH, rlcore.LossPostProcessor(rlcore.NLLLoss()))
    sys.setprofile(None)
    return entered & _versions.PATCHES.keys()


def test_the_manual_lists_the_patches_of_a_plain_training_call(tiny):
    page = (ROOT / "docs/architecture.md").read_text()
    (paragraph,) = (text for text in page.split("\n\n") if text.startswith("A plain training call"))
    listed = set(re.findall(r"`(\w+)`", paragraph)) & _versions.PATCHES.keys()
    (entered,) = run_ranks(1, patches_of_a_plain_call, tiny())
    assert entered == listed
