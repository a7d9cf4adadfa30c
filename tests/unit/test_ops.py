"""The ops in one process, on every back end, against float64."""

import contextlib
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rlcore import Sampling, VocabShard, default_backend, linear_logprobs, linear_topk, token_logprobs, token_topk
from rlcore.ops import _gemm, _head_tiles, few_rows_linear, sample_tokens
from rlcore.ops._options import make_options
from rlcore.ops._tiles import Tokens
from tests import reference
from tests.op_cases import CudaGemms, as_if_on_cuda, both_ops, check_linear_case, check_token_case
from tests.watch import Watch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in Triton's interpreter


def test_token_properties(backend):
    for seed in range(25 if backend == "triton" else 150):
        check_token_case(seed, backend)


def test_linear_properties(backend):
    for seed in range(15 if backend == "triton" else 100):
        check_linear_case(seed, backend)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0.01, 3, 30])
@pytest.mark.parametrize("options", [{}, {"sampling": Sampling(0.7), "softcap": 30.0}], ids=["plain", "capped"])
@pytest.mark.parametrize("entropy", [False, True])  # they take different kernels
def test_as_accurate_as_float32_pytorch(backend, dtype, spread, options, entropy):
    rows, width = (8, 9001) if backend == "triton" else (32, 50021)
    logits = (spread * torch.randn(rows, width)).to(dtype).requires_grad_()
    targets = torch.randint(width, (rows, 1))
    targets[::2, 0] = logits[::2].argmax(1)
    upstream = [torch.randn(rows, 1), torch.randn(rows)]

    def with_gradient(logprobs, entropies, leaf):
        outputs = [logprobs, entropies] if entropy else [logprobs]
        return [*outputs, *reference.gradients(outputs, upstream, leaf)]

    def by_pytorch(leaf, precision):
        logprobs, _, entropies = reference.scores(leaf.to(precision), targets, **options)
        return with_gradient(logprobs, entropies, leaf)

    scores = token_logprobs(logits, targets, entropy=entropy, backend=backend, **options)
    ours = with_gradient(scores.logprobs, scores.entropy, logits)
    plain = by_pytorch(logits, torch.float32)
    exact = by_pytorch(logits.detach().double().requires_grad_(), torch.float64)
    for triple in zip(ours, plain, exact):
        reference.assert_as_accurate(*triple)


def test_temperature_applies_once(backend):
    for scores in both_ops(torch.tensor([[0.0, 1, 2]]), torch.tensor([2]), sampling=Sampling(0.5), backend=backend):
        assert scores.logprobs.item() == pytest.approx(-0.14293, abs=1e-5)


@pytest.mark.parametrize("width", [1, 5, 127, 129, 1025])
def test_padding_and_tails_have_no_probability(backend, width):
    logits = torch.cat([torch.full((1, width), -20.0), torch.full((1, 3), 50.0)], 1)
    for scores in both_ops(logits, torch.tensor([0]), shard=VocabShard(vocab_size=width), backend=backend):
        assert scores.logprobs.item() == pytest.approx(-math.log(width), abs=1e-6)
        assert scores.logprobs.item() <= 0


def test_each_token_has_its_own_upstream_gradient(backend):
    weight = torch.zeros(2, 1, requires_grad=True)
    scores = linear_logprobs(torch.tensor([[1.0], [2.0]]), weight, torch.tensor([0, 1]), backend=backend)
    scores.logprobs.backward(torch.tensor([0.0, 1.0]))
    assert_close(weight.grad, torch.tensor([[-1.0], [1.0]]))


def test_offsets_past_32_bits(backend):
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16)  # untouched pages cost nothing
    rows = memory.as_strided((3, 64), (2**30, 1))
    rows.copy_(torch.randn(3, 64))
    results = []
    for logits in (rows.contiguous().requires_grad_(), rows.requires_grad_()):
        logprobs = token_logprobs(logits, torch.tensor([1, 2, 3]), inplace_backward=True, backend=backend).logprobs
        results.append((logprobs, torch.autograd.grad(logprobs.sum(), logits)[0]))
    assert_close(*results, atol=0, rtol=0)


def test_minus_infinity_gives_finite_entropy_and_gradients(backend):
    logits = torch.randn(2, 5000)
    logits[:, :4500] = -math.inf
    scores = token_logprobs(logits.requires_grad_(), torch.tensor([4600, 0]), entropy=True, backend=backend)
    (scores.logprobs + scores.entropy).backward(torch.ones(2))
    assert scores.logprobs[1] == -math.inf
    assert logits.grad.isfinite().all()
    assert not logits.grad[:, :4500].any()
    assert_close(scores.entropy, torch.distributions.Categorical(logits=logits[:, 4500:]).entropy())


@pytest.mark.parametrize("poison", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize("sampling", [None, Sampling(top_k=2), Sampling(top_p=0.5)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_broken_row_scores_nan_and_spoils_no_other(backend, poison, sampling, dtype):
    logits = torch.randn(2, 300).to(dtype)
    targets = logits.argmax(1)
    logits[0, (targets[0] + 1) % 300] = poison
    scores = token_logprobs(logits, targets, sampling=sampling, backend=backend)
    assert scores.logprobs[0].isnan()
    assert scores.logprobs[1].isfinite()


@pytest.mark.parametrize("target", [-100, 5, 2**40])
def test_an_out_of_range_target_is_never_a_number(backend, target):
    logits, options = torch.randn(2, 8), {"shard": VocabShard(vocab_size=5), "backend": backend}
    if logits.is_cuda:
        for scores in both_ops(logits, torch.tensor([0, target]), **options):
            assert scores.logprobs.isnan().tolist() == [False, True]
        return
    with pytest.raises(ValueError, match=f"target {target} at token 1"):
        token_logprobs(logits, torch.tensor([0, target]), **options)
    with pytest.raises(ValueError, match=f"target {target} at token 1"):
        linear_logprobs(logits, torch.eye(8), torch.tensor([0, target]), mask=torch.tensor([0, 1]), **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sampling", [Sampling(top_p=0.9), Sampling(top_k=700), Sampling(top_k=3, top_p=0.1)])
def test_flat_distributions_and_ties(backend, dtype, sampling):
    logits = torch.stack([torch.zeros(1000), 1e-3 * torch.randn(1000), torch.randint(-2, 1, (1000,)) * 1.0]).to(dtype)
    logits[0, ::2] = -0.0
    scores = token_logprobs(logits, torch.arange(1000).expand(3, -1), sampling=sampling, backend=backend)
    assert_close(scores.logprobs, reference.distribution(logits.double(), sampling)[1].float())


def test_top_k_breaks_ties_by_the_lower_id(backend):
    logits = torch.tensor([[1.0, 3, 3, -0.0, 3, 0, -math.inf]])
    assert token_topk(logits, 7, backend=backend).indices.tolist() == [[1, 2, 4, 0, 3, 5, 6]]
    assert linear_topk(logits[:, :6], torch.eye(6), 2, backend=backend).indices.tolist() == [[1, 2]]


def test_strided_logits_are_saved_but_never_copied(backend):
    logits = torch.randn(3, 9, 1000).bfloat16().requires_grad_()
    targets, saved = torch.zeros(3, 8, dtype=torch.int64), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x), Watch() as watch:
        token_logprobs(logits[:, :-1], targets, entropy=True, chunk_size=2, backend=backend)
    assert watch.largest() <= 2 * 1000
    assert [x.data_ptr() for x in saved if x.numel() > 24] == [logits.data_ptr()]


def inplace_loss(logits, backend):
    """For logits [4, 50], with the gradient eye(4, 50) - softmax."""
    scores = token_logprobs(logits, torch.arange(4), inplace_backward=True, backend=backend)
    return scores.logprobs.sum()


def test_inplace_backward_gives_the_gradient(backend):
    source = torch.randn(4, 50, requires_grad=True)
    inplace_loss(source * 1, backend).backward()
    assert_close(source.grad, torch.eye(4, 50) - source.softmax(1))


def test_inplace_backward_refuses_a_second_backward(backend):
    loss = inplace_loss(torch.randn(4, 50, requires_grad=True) * 1, backend)
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace_backward"):
        loss.backward()


def test_inplace_backward_makes_another_reader_of_the_logits_raise(backend):
    logits = torch.randn(4, 50, requires_grad=True) * 1
    loss = logits.square().sum() + inplace_loss(logits, backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_backward_spares_another_reader_under_checkpointing(backend):
    def two_readers(x):
        x = x * 1
        return x.square().sum() + inplace_loss(x, backend)

    source = torch.randn(4, 50, requires_grad=True)
    (gradient,) = torch.autograd.grad(checkpoint(two_readers, source, use_reentrant=False), source)
    assert_close(gradient, 2 * source + torch.eye(4, 50) - source.softmax(1))


def test_inplace_backward_spares_rows_that_share_memory(backend):
    row = torch.randn(50, requires_grad=True)
    inplace_loss(row.expand(4, 50), backend).backward()
    assert_close(row.grad, torch.eye(4, 50).sum(0) - 4 * row.softmax(0))


@pytest.mark.parametrize(
    ("cache_bytes", "frozen", "work"),
    # Of 24 rows, 12 are scored and 8 of those have a gradient.
    [(2**30, False, 12 + 2 * 8), (0, False, 12 + 3 * 8), (2**30, True, 12 + 8)],
)
def test_gemms_cover_only_the_rows_that_matter(cache_bytes, frozen, work):
    hidden, weight = torch.randn(24, 16, requires_grad=True), torch.randn(9000, 16, requires_grad=not frozen)
    mask, upstream = torch.arange(24) % 2 == 0, (torch.arange(24) % 3 != 0).float()
    with Watch() as watch:
        scores = linear_logprobs(hidden, weight, torch.arange(24), mask=mask, cache_bytes=cache_bytes, chunk_size=5)
        scores.logprobs.backward(upstream)
    assert watch.multiply_adds == work * weight.numel()


def test_the_cache_respects_its_budget():
    hidden, weight, targets = torch.randn(64, 8, requires_grad=True), torch.randn(20000, 8), torch.arange(64)
    budget = 64 * 9000 * 4
    with Watch() as watch:
        linear_logprobs(hidden, weight, targets, cache_bytes=budget).logprobs.sum().backward()
    assert watch.largest() * 4 <= budget
    assert 2 < watch.multiply_adds / (64 * weight.numel()) < 3


def test_nothing_is_cached_under_no_grad():
    hidden, weight, targets = torch.randn(64, 8, requires_grad=True), torch.randn(80000, 8), torch.arange(64)
    with torch.no_grad(), Watch() as watch:
        linear_logprobs(hidden, weight, targets)
    assert watch.largest() < 64 * 80000 / 4


def test_a_float32_head_does_not_copy_the_weight():
    hidden, weight = torch.randn(4, 64).bfloat16(), torch.randn(80000, 64).bfloat16().requires_grad_()
    with Watch() as watch:
        scores = linear_logprobs(hidden, weight, torch.arange(4), logits_dtype=torch.float32)
        scores.logprobs.sum().backward()
    assert watch.largest(torch.float32) < weight.numel() / 4
    assert_close(scores.logprobs, (hidden.double() @ weight.double().T).log_softmax(1).diag().float())


def test_processors_with_bf16_instructions_get_the_same_answers(monkeypatch):
    monkeypatch.setattr("rlcore.ops._gemm._cpu_multiplies", lambda dtype: True)
    for seed in range(40):
        check_linear_case(seed, "native")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "setting",
    ["checkpoint", "reentrant", "compile", "retain_graph", "autocast", "inference_mode"],
)
def test_inside_other_programs(fused, setting):
    torch.manual_seed(0)
    hidden, weight = (torch.randint(-4, 5, (n, 8)).div(4).requires_grad_() for n in (6, 40))  # exact in bf16
    targets = torch.arange(6)

    def loss(hidden):
        hidden = hidden * 1
        scores = linear_logprobs(hidden, weight, targets) if fused else token_logprobs(hidden @ weight.T, targets)
        return scores.logprobs.sum() * 2

    wanted = 2 * (hidden @ weight.T).log_softmax(1).diag().sum()
    if setting == "inference_mode":
        with torch.inference_mode():
            return assert_close(loss(hidden), wanted)
    with torch.autocast("cpu", enabled=setting == "autocast"):
        if setting in ("checkpoint", "reentrant"):
            value = checkpoint(loss, hidden, use_reentrant=setting == "reentrant")
        else:
            value = (torch.compile(loss, backend="aot_eager") if setting == "compile" else loss)(hidden)
    if setting == "retain_graph":
        torch.autograd.grad(value, hidden, retain_graph=True)
    value.backward()
    assert_close(value, wanted)
    tolerance = {"atol": 0.03, "rtol": 0.01} if setting == "autocast" else {}
    assert_close((hidden.grad, weight.grad), torch.autograd.grad(wanted, (hidden, weight)), **tolerance)


@pytest.mark.parametrize(
    ("kind", "pattern", "call"),
    [
        (ValueError, "temperature 0", lambda x, t: Sampling(0)),
        (ValueError, "temperature", lambda x, t: Sampling(math.nan)),
        (ValueError, "top_k", lambda x, t: Sampling(top_k=0)),
        (ValueError, "top_p", lambda x, t: Sampling(top_p=1.5)),
        (TypeError, "sampling", lambda x, t: token_logprobs(x, t, sampling={"top_k": 1})),
        (TypeError, "float32", lambda x, t: token_logprobs(x.double(), t)),
        (TypeError, "integers", lambda x, t: token_logprobs(x, t.float())),
        (ValueError, "targets must be", lambda x, t: token_logprobs(x, t[1:])),
        (ValueError, "mask must be", lambda x, t: token_logprobs(x, t, mask=t[1:])),
        (ValueError, "chunk_size", lambda x, t: token_logprobs(x, t, chunk_size=0)),
        (ValueError, "backend", lambda x, t: token_logprobs(x, t, backend="cuda")),
        (ValueError, "do not tile", lambda x, t: token_logprobs(x, t, shard=VocabShard(vocab_size=9))),
        (ValueError, "k = 6", lambda x, t: token_topk(x, 6)),
        (ValueError, "weight must be", lambda x, t: linear_logprobs(x, x.T, t)),
        (TypeError, "to mix", lambda x, t: linear_logprobs(x, x.half(), t)),
    ],
)
def test_bad_arguments(kind, pattern, call):
    with pytest.raises(kind, match=pattern):
        call(torch.zeros(3, 5), torch.arange(3))


@pytest.mark.parametrize("rows", [1, 2, 11, 32, 128, 129])
@pytest.mark.parametrize(("outputs", "width"), [(5, 8), (401, 173)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_few_rows_linear_is_linear(rows, outputs, width, device):
    # Small integers, so that no order of summation rounds.
    shapes = [(rows, 1, width), (outputs, width), (outputs,)]
    inputs = [torch.randint(-4, 5, shape, device=device).float() for shape in shapes]
    assert torch.equal(few_rows_linear(*inputs), torch.nn.functional.linear(*inputs))


# The branches for other devices, as far as a CPU can take them.


def check_product_is_not_rounded(dtype, device):
    total = torch.full((2, 3), 0.5, device=device)
    ones = torch.ones(2049, 3, dtype=dtype, device=device)  # neither 16-bit format holds 2049
    _gemm.add_product(total, ones[:, :2].T, ones)
    assert (total == 2049.5).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cuda_products_suit_the_installed_torch(dtype):
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    with as_if_on_cuda(), CudaGemms(takes_float32_addend=release >= (2, 10)):
        check_product_is_not_rounded(dtype, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("as_before_2_10", [False, True])
def test_products_are_not_rounded_on_a_gpu(monkeypatch, dtype, as_before_2_10):
    if as_before_2_10:
        monkeypatch.setattr(_gemm, "_ADDMM_TAKES_FLOAT32_ADDEND", False)
    check_product_is_not_rounded(dtype, "cuda")


@pytest.mark.parametrize(("from_2_10", "gemm"), [(False, "mm.dtype"), (True, "addmm.dtype_out")])
def test_linear_properties_as_if_on_cuda(monkeypatch, from_2_10, gemm):
    monkeypatch.setattr(_gemm, "_ADDMM_TAKES_FLOAT32_ADDEND", from_2_10)
    monkeypatch.setattr(_gemm, "_cpu_multiplies", lambda dtype: True)
    with as_if_on_cuda(), CudaGemms(takes_float32_addend=from_2_10) as gemms:
        for seed in range(30):
            check_linear_case(seed, "torch")
    assert gemms.calls == {gemm, "mm.dtype_out"}  # the second is a float32 head's forward


def test_token_properties_as_if_on_cuda():
    with as_if_on_cuda():
        for seed in range(40):
            check_token_case(seed, "torch")


@pytest.mark.parametrize("target", [-100, 5, 2**40])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_bad_target_spoils_only_its_row_as_if_on_cuda(backend, target):
    logits = torch.randn(2, 8, requires_grad=True)
    options = {"shard": VocabShard(vocab_size=5), "backend": backend}
    with as_if_on_cuda():
        for scores in both_ops(logits, torch.tensor([0, target]), **options):
            (gradient,) = torch.autograd.grad(scores.logprobs.sum(), logits)
            assert scores.logprobs.isnan().tolist() == [False, True]
            assert gradient.isnan().any(1).tolist() == [False, True]


@pytest.mark.parametrize("sampling", [None, Sampling(top_k=5), Sampling(top_k=300, top_p=0.9)])
def test_given_logits_need_no_host_sync(sampling):
    """Meta tensors have no values, so reading one on the host raises."""
    logits = torch.empty(2, 3, 400, dtype=torch.bfloat16, device="meta", requires_grad=True)
    targets = torch.empty(2, 3, 4, dtype=torch.int64, device="meta")
    options = {"mask": targets[..., 0] > 0, "sampling": sampling, "softcap": 7.0}
    scores = token_logprobs(logits, targets, entropy=True, **options)
    top = token_topk(logits, 4, **options)
    (scores.logprobs.sum() + scores.entropy.sum() + top.logits.sum()).backward()
    assert logits.grad.is_meta

    uniforms = torch.empty(3, dtype=torch.float64, device="meta")
    ids, _ = sample_tokens(logits.detach()[0], uniforms, VocabShard(), sampling)
    assert ids.is_meta


@pytest.mark.parametrize(
    ("rows", "cache_bytes", "chunk_size", "largest"),
    [
        (8192, 2**30, None, (8192, 8192)),
        (8192, 0, None, (8192, 4096)),
        (9000, 2**30, None, (4500, 14848)),  # two equal blocks of rows
        (8192, 2**30, 256, (8192, 1536)),  # within 256 x 50,000
        (8192, 2**30, 2, (97, 1024)),
    ],
)
def test_the_head_takes_large_16_bit_tiles_off_the_cpu(rows, cache_bytes, chunk_size, largest):
    hidden, weight = (torch.empty(n, 8, dtype=torch.bfloat16, device="meta") for n in (rows, 50000))
    options = make_options(len(weight), weight.device, shard=None, sampling=None, chunk_size=chunk_size)
    head_options = _head_tiles.HeadOptions(torch.bfloat16, cache_bytes, reduce_hidden_grad=True, differentiable=True)
    head = _head_tiles.HeadTiles(hidden, weight, None, Tokens(rows), options, head_options)
    shapes = [tile.logits.shape[1:] for _, tile in head]
    assert head.gemm_dtype == torch.bfloat16
    assert max(shapes) == largest
    assert sum(shape.numel() for shape in shapes) == rows * 50000


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_float32_head_multiplies_only_bf16_unconverted_on_cuda(dtype, device):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in ((4, 64), (300, 64), (300,))]
    hidden, weight, bias = inputs
    with contextlib.ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(as_if_on_cuda())
            stack.enter_context(CudaGemms(takes_float32_addend=True))
        watch = stack.enter_context(Watch())
        targets = torch.arange(4, device=device)
        got = linear_logprobs(hidden, weight, targets, bias=bias, logits_dtype=torch.float32).logprobs
        got.sum().backward()
    assert (watch.largest(torch.float32) < weight.numel()) == (dtype == torch.bfloat16)
    wanted = torch.nn.functional.linear(*(x.double() for x in inputs)).log_softmax(1).diag()
    assert_close(got, wanted.float(), atol=1e-4, rtol=0)
    assert_close([x.grad for x in inputs], torch.autograd.grad(wanted.sum(), inputs), atol=0.03, rtol=0.01)


def test_few_rows_linear_keeps_the_usual_product_off_the_cpu():
    hidden, weight = torch.empty(4, 8, device="meta"), torch.empty(5, 8, device="meta")
    with Watch() as watch:
        few_rows_linear(hidden, weight)
    assert [shape for _, shape in watch.made] == [(4, 5)]


@pytest.mark.parametrize(("device", "name"), [("cpu", "native"), ("cuda", "triton"), ("meta", "torch")])
def test_the_default_back_end_follows_the_device(device, name):
    assert default_backend(device) == name


@pytest.mark.parametrize("name", ["native", "triton"])
def test_a_back_end_refuses_a_device_it_cannot_read(name):
    with pytest.raises(ValueError, match="cannot run on meta"):
        token_topk(torch.empty(2, 5, device="meta"), 1, backend=name)


@pytest.mark.gpu
def test_the_torch_back_end_on_a_gpu():
    with torch.device("cuda"):
        for seed in range(40):
            check_token_case(seed, "torch")
            check_linear_case(seed, "torch")


@pytest.mark.gpu
def test_kernels_run_on_the_gpu_that_holds_the_logits():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0), torch.device("cuda:1"):
        for seed in range(10):
            check_token_case(seed, "triton")


@pytest.mark.parametrize("cache_bytes", [0, 2**28])
@pytest.mark.parametrize(("device", "tokens"), [("cpu", 1100), pytest.param("cuda", 9000, marks=pytest.mark.gpu)])
def test_a_head_of_several_tiles_each_way_under_autocast(device, tokens, cache_bytes):
    torch.manual_seed(0)
    # Multiples of 1/4 this small make every logit exact in bf16.
    inputs = [torch.randint(-4, 5, (n, 8), device=device).div(4).requires_grad_() for n in (tokens, 9000)]
    hidden, weight = inputs
    targets = torch.randint(9000, (tokens,), device=device)
    with torch.autocast(device, torch.bfloat16):
        got = linear_logprobs(hidden, weight, targets, cache_bytes=cache_bytes).logprobs
    wanted = -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")
    assert_close(got, wanted, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logprobs.sum(), inputs) for logprobs in (got, wanted)]
    assert_close(*gradients, atol=0.03, rtol=0.01)
