"""The full-vocabulary KL, and the rest outside the targets, in one process, on every back end, against float64."""

import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from rlcore.ops import _gemm, linear_kl, linear_logprobs
from tests.kl_cases import check_kl_case, check_rest_case, exact_kl, exact_rest
from tests.op_cases import CudaGemms, as_if_on_cuda, both_ops
from tests.watch import Watch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter
both_directions = pytest.mark.parametrize("direction", ["reverse", "forward"])


def test_kl_properties(backend):
    for seed in range(12 if backend == "triton" else 100):
        check_kl_case(seed, backend)


def test_rest_properties(backend):
    for seed in range(8 if backend == "triton" else 60):
        check_rest_case(seed, backend)


def test_kl_properties_as_if_on_cuda(monkeypatch):
    monkeypatch.setattr(_gemm, "_cpu_multiplies", lambda dtype: True)
    with as_if_on_cuda(), CudaGemms(takes_float32_addend=True):
        for seed in range(30):
            check_kl_case(seed, "torch")
            check_rest_case(seed, "torch")


@pytest.mark.gpu
def test_the_torch_back_end_on_a_gpu():
    with torch.device("cuda"):
        for seed in range(30):
            check_kl_case(seed, "torch")
            check_rest_case(seed, "torch")


def kl_of_logits(logits, teacher_logits, **options):
    """One row's KL and its gradient. As biases, the logits reach the kernels unrounded, -inf included."""
    bias, zeros = logits.clone().requires_grad_(), (torch.zeros(1, 1), torch.zeros(len(logits), 1))
    kl = linear_kl(*zeros, *zeros, bias=bias, teacher_bias=teacher_logits, **options)[0]
    return kl.detach(), torch.autograd.grad(kl, bias)[0]


def exact_kl_of_logits(logits, teacher_logits, direction):
    leaf = logits.double().requires_grad_()
    kl = exact_kl(leaf, teacher_logits.double(), direction)
    return kl.detach(), torch.autograd.grad(kl, leaf)[0]


def relative_error(got, wanted):
    return float((got.double() - wanted).norm() / wanted.norm())


@both_directions
@pytest.mark.parametrize("noise", [1e-2, 1e-3])
def test_nearly_equal_models(backend, direction, noise):
    """The KL is 5e-5 or 5e-7. Float32 `log_softmax` is off by about 1e-7, whatever the KL."""
    logits = 3 * torch.randn(9001)
    teacher = logits + noise * torch.randn(9001)
    kl, gradient = kl_of_logits(logits, teacher, direction=direction, backend=backend)
    wanted_kl, wanted_gradient = exact_kl_of_logits(logits, teacher, direction)
    assert relative_error(kl, wanted_kl) < 3e-7 / noise
    assert relative_error(gradient, wanted_gradient) < 3e-7 / noise


@both_directions
def test_equal_models_give_exactly_zero(backend, direction):
    logits = 3 * torch.randn(5000)
    kl, gradient = kl_of_logits(logits, logits, direction=direction, temperature=0.7, backend=backend)
    assert kl == 0 and not gradient.any()


@both_directions
@pytest.mark.parametrize(("lead", "teachers_lead"), [(25, 0), (0, 25), (25, 22), (25, -200), (-200, 25)])
def test_confident_models(backend, direction, lead, teachers_lead):
    """With a lead of 25, all other ids together have about 1e-7."""
    logits, teacher = torch.randn(2, 5000)
    logits[3000] += lead
    teacher[3000] += teachers_lead
    kl, gradient = kl_of_logits(logits, teacher, direction=direction, backend=backend)
    wanted_kl, wanted_gradient = exact_kl_of_logits(logits, teacher, direction)
    assert relative_error(kl, wanted_kl) < 1e-5
    assert relative_error(gradient, wanted_gradient) < 1e-5


@both_directions
def test_ids_of_no_probability(backend, direction):
    logits, teacher = torch.randn(2, 2100)
    wanted_kl, wanted_gradient = exact_kl_of_logits(logits[2060:], teacher[2060:], direction)
    logits[:2060] = teacher[:2060] = -math.inf  # more than a whole tile
    kl, gradient = kl_of_logits(logits, teacher, direction=direction, backend=backend)
    assert_close(kl, wanted_kl.float())
    assert_close(gradient, torch.cat([torch.zeros(2060), wanted_gradient.float()]))

    (teacher if direction == "reverse" else logits)[-1] = -math.inf
    assert kl_of_logits(logits, teacher, direction=direction, backend=backend)[0] == math.inf


@both_directions
@pytest.mark.parametrize("model", [0, 1])
def test_a_nan_spoils_only_its_row(backend, direction, model):
    hidden, weight = torch.randn(2, 3, 4), torch.randn(2, 50, 4)
    hidden[model, 1, 0] = math.nan
    kl = linear_kl(hidden[0], weight[0], hidden[1], weight[1], direction=direction, backend=backend)
    assert kl.isnan().tolist() == [False, True, False]


def two_heads(tokens=12, vocab=3000):
    """The student's hidden size is 8, and the teacher's 16."""
    torch.manual_seed(0)
    student = [torch.randn(rows, 8, requires_grad=True) for rows in (tokens, vocab)]
    return *student, torch.randn(tokens, 16), torch.randn(vocab, 16)


def products(run):
    """What `run` returns, and its multiply-adds for each id of the vocabulary."""
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        result = run()
    return result, counter.get_total_flops() / (2 * 3000)


@pytest.mark.parametrize(("cache_bytes", "recomputed_width"), [(2**30, 0), (6 * 3000 * 4, 8), (0, 8 + 16)])
def test_only_rows_that_matter_enter_a_gemm(cache_bytes, recomputed_width):
    """6 rows are live, and 2 of them have a gradient. A budget for one cache goes to the wider model."""
    heads, mask = two_heads(), torch.arange(12) % 2 == 0
    kl, forward = products(lambda: linear_kl(*heads, mask=mask, cache_bytes=cache_bytes))
    _, backward = products(kl[:4].sum().backward)
    assert (forward, backward) == (6 * (8 + 16), 2 * (2 * 8 + recomputed_width))


def test_logprobs_and_kl_share_the_students_gemms():
    hidden, weight, teacher_hidden, teacher_weight = two_heads()

    def step():
        teacher = {"teacher_hidden": teacher_hidden, "teacher_weight": teacher_weight}
        scores = linear_logprobs(hidden, weight, torch.arange(12), **teacher)
        (scores.logprobs + scores.teacher_kl).sum().backward()

    assert products(step)[1] == 12 * (3 * 8 + 16)


def test_neither_models_logits_are_ever_whole():
    heads = two_heads(tokens=200, vocab=20000)
    with Watch() as watch:
        linear_kl(*heads, cache_bytes=0).sum().backward()
    assert watch.largest(torch.float32) <= 200 * 20000 // 10


def test_a_teacher_gets_no_gradient_and_may_come_from_inference_mode():
    hidden, weight, teacher_hidden, teacher_weight = two_heads()
    with torch.inference_mode():
        states = teacher_hidden.clone()
    kl = linear_kl(hidden, weight, states, teacher_weight.requires_grad_())
    first, second = (torch.autograd.grad(kl.sum(), hidden, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    kl.sum().backward()
    assert teacher_weight.grad is None


@pytest.mark.parametrize(
    ("changes", "error", "pattern"),
    [
        ({"teacher_weight": torch.zeros(1500, 16)}, ValueError, "1500 rows and weight 3000"),
        ({"teacher_weight": torch.zeros(3000, 8)}, ValueError, r"teacher_weight must be \[V/tp, 16\]"),
        ({"teacher_hidden": torch.zeros(11, 16)}, ValueError, r"teacher_hidden must be \[12\]"),
        ({"teacher_hidden": torch.zeros(12, 16).half()}, TypeError, "teacher_hidden is torch.float16"),
        ({"teacher_weight": None}, TypeError, "teacher_weight"),
        ({"teacher_bias": torch.zeros(7)}, ValueError, "teacher_bias"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap"),
        ({"direction": "backward"}, ValueError, "direction"),
        ({"temperature": 0}, ValueError, "temperature"),
    ],
)
def test_bad_arguments_are_named(changes, error, pattern):
    arguments = dict(zip(("hidden", "weight", "teacher_hidden", "teacher_weight"), two_heads()))
    with pytest.raises(error, match=pattern):
        linear_kl(**arguments | changes)


def test_half_a_teacher_is_refused():
    hidden, weight, teacher_hidden, _ = two_heads()
    with pytest.raises(ValueError, match="both teacher_hidden and teacher_weight"):
        linear_logprobs(hidden, weight, torch.arange(12), teacher_hidden=teacher_hidden)


@pytest.mark.parametrize("lead", [18, 47, 300])
def test_a_confident_models_rest_keeps_its_value_and_gradient(backend, lead):
    logits, targets = torch.randn(1, 60), torch.arange(4)[None]
    logits[0, :4] += lead
    exact, marked = logits.double().requires_grad_(), torch.ones(1, 4, dtype=torch.bool)
    wanted = exact_rest(exact.log_softmax(1), targets, marked)
    (wanted_gradient,) = torch.autograd.grad(wanted, exact)
    for scores in both_ops(logits.requires_grad_(), targets, rest_of=marked, backend=backend):
        assert_close(scores.rest_logprobs, wanted.float())
        assert_close(torch.autograd.grad(scores.rest_logprobs, logits)[0], wanted_gradient.float(), atol=0, rtol=1e-5)
