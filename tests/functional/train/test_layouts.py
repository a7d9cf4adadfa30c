"""Every layout gives what transformers gives in one process."""

import random

import pytest
import torch

import rlcore
from rlcore import LossPostProcessor, megatron_forward_backward
from tests import tiny as t
from tests.functional.settings import OVERLAP, PER_TOKEN, RECOMPUTE, SP
from tests.functional.training import LENGTHS, compare, compare_gradient_norm
from tests.ranks import run_ranks
from tests.watch import GpuRules

# name: ranks, family, layout, Megatron settings, DDP settings
LAYOUTS = {
    "one": (1, "llama", {}, {}, {}),
    **{
        f"{family}-{name}": (ranks, family, layout, {}, {})
        for family in ("llama", "qwen2", "qwen3")
        for name, ranks, layout in [
            ("tp2", 2, {"tp": 2}),
            ("pp2", 2, {"pp": 2}),
            ("dp2", 2, {}),
            ("tp2-pp2", 4, {"tp": 2, "pp": 2}),
        ]
    },
    "tp2-sp": (2, "qwen3", {"tp": 2}, SP | {"recompute_granularity": "selective"}, {}),
    "cp2": (2, "llama", {"cp": 2}, {}, {}),
    "cp3-per-token": (3, "qwen2", {"cp": 3}, PER_TOKEN, {}),
    "pp4": (4, "llama", {"pp": 4}, {}, {}),
    "pp2-vpp2": (2, "llama", {"pp": 2, "vpp": 2}, {}, {}),
    "pp2-vpp2-dp2-overlap": (4, "qwen2", {"pp": 2, "vpp": 2}, RECOMPUTE, OVERLAP),
    "cp2-dp2-overlap": (4, "llama", {"cp": 2}, PER_TOKEN, OVERLAP),
    "tp2-pp2-cp2": (8, "qwen3", {"tp": 2, "pp": 2, "cp": 2}, SP | RECOMPUTE, {}),
    "moe-tp2": (2, "qwen3_moe", {"tp": 2}, {}, {}),
    "moe-ep2": (2, "qwen3_moe", {"ep": 2}, {}, {"distributed": True}),
    "moe-tp2-ep2-pp2": (4, "qwen3_moe", {"tp": 2, "ep": 2, "pp": 2}, PER_TOKEN, {}),
    "moe-cp2-ep4": (4, "qwen3_moe", {"cp": 2, "ep": 4}, RECOMPUTE, OVERLAP),
}


def check_layout(folder, layout, settings, ddp, batch, wanted):
    rlcore.init_distributed(**layout)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings), t.ddp_config(**ddp))
    compare(model, batch, wanted, max_tokens=32)
    compare(model, batch, wanted, fused=False, micro_batch_size=3)
    compare_gradient_norm(model, batch, wanted)


# The quick suite has each kind of parallelism alone, and all at once.
SLOW = [f"{family}-{name}" for family in ("qwen2", "qwen3") for name in ("tp2", "pp2", "dp2")]
SLOW += ["llama-tp2-pp2", "qwen3-tp2-pp2", "cp3-per-token", "pp4", "cp2-dp2-overlap", "moe-cp2-ep4"]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in LAYOUTS])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_layout(tiny, name, backend):
    ranks, family, *settings = LAYOUTS[name]
    if backend == "nccl" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    batch = t.make_batch(LENGTHS)
    wanted = t.expected(tiny(family), batch)
    run_ranks(ranks, check_layout, tiny(family), *settings, batch, wanted, backend=backend)


def random_case(folder, seed):
    """A batch, what transformers makes of it, and options for `compare`."""
    draw = random.Random(seed)

    def length():
        return draw.choice([0, 1, 2, draw.randint(3, 20), draw.randint(3, 20)])

    lengths = [*(length() for _ in range(draw.randint(2, 7))), 6]
    batch = t.make_batch(lengths, seed, width=20)
    nothing_scored, idle_replica = seed == 5, seed == 1
    batch["sample_mask"] = torch.tensor([not nothing_scored and draw.random() < 0.8 for _ in lengths])
    rows = list(range(len(lengths)))
    cut = 0 if idle_replica else draw.randint(0, len(rows))
    sampling = rlcore.Sampling(draw.choice([1, 0.7]))
    options = {"split": [rows[:cut], rows[cut:]], "fused": seed % 3 != 2, "sampling": sampling}
    if seed % 2:
        options["micro_batch_size"] = draw.randint(1, 3)
    else:
        options["max_tokens"] = draw.choice([20, 50])
    return batch, t.expected(folder, batch, sampling=sampling), options


def check_cases(folder, layout, settings, cases):
    rlcore.init_distributed(**layout)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, **settings))
    for index, (batch, wanted, options) in enumerate(cases):
        if index:
            compare(model, batch, wanted, **options)
        else:
            with GpuRules():
                compare(model, batch, wanted, **options)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [
        pytest.param({"cp": 2}, {}, marks=pytest.mark.slow),
        pytest.param({"tp": 2}, SP | PER_TOKEN, marks=pytest.mark.slow),
        ({"pp": 2, "vpp": 2}, {}),
    ],
    ids=["cp", "sp", "vpp"],
)
def test_ragged_batches_on_two_replicas(tiny, layout, settings):
    cases = [random_case(tiny(), seed) for seed in range(6)]
    run_ranks(4, check_cases, tiny(), layout, settings, cases)


def check_bf16(folder, layout, batch, wanted):
    rlcore.init_distributed(**layout)
    model = rlcore.wrap_ddp(rlcore.load_pretrained(folder, dtype=torch.bfloat16, **SP))
    errors = []
    for fused in (True, False):
        t.zero_gradients(model)
        processor = LossPostProcessor(t.example_loss, entropy=True, fused_head=fused)
        megatron_forward_backward(model, batch, processor, max_tokens=32)
        errors.append(gradient_error(t.whole_gradients(model), wanted))
    return max(errors)


def gradient_error(gradients, wanted):
    return torch.cat([(gradients[name] - x).flatten() for name, x in wanted["gradients"].items()]).norm()


@pytest.mark.parametrize("layout", [{"tp": 2, "pp": 2}, {"tp": 2, "cp": 2}], ids=["tp2-pp2", "tp2-cp2"])
def test_bf16_is_as_accurate_as_transformers_in_bf16(tiny, layout):
    from transformers import AutoModelForCausalLM

    batch = t.make_batch(LENGTHS)
    wanted = t.expected(tiny(), batch)
    in_bf16 = AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.bfloat16)
    plain = t.expected(tiny(), batch, model=in_bf16)
    errors = run_ranks(4, check_bf16, tiny(), layout, batch, wanted)
    assert max(errors) < 2 * gradient_error(plain["gradients"], wanted)
