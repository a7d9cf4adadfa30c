"""Seeded random calls of the ops, checked against float64. Every rank of `group` draws the same case."""

import contextlib
import math
import random
from unittest import mock

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore import Sampling, VocabShard, linear_logprobs, linear_topk, token_logprobs, token_topk
from rlcore.ops import _head_tiles
from tests import reference


@contextlib.contextmanager
def as_if_on_cuda():
    """Python code takes its `is_cuda` and `not is_cpu` branches, while the numbers stay on the CPU."""
    with mock.patch.object(torch.Tensor, "is_cpu", False), mock.patch.object(torch.Tensor, "is_cuda", True):
        yield


@contextlib.contextmanager
def narrow_tiles():
    """So that a few thousand ids take several tiles, and a cache can hold some of them."""
    with mock.patch.dict(_head_tiles._TILES, cpu=(1024, 2048)):
        yield


def both_ops(logits, targets, **options):
    yield token_logprobs(logits, targets, **options)
    yield linear_logprobs(logits, torch.eye(logits.shape[-1]), targets, **options)


class Case:
    def __init__(self, seed, backend, group):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
        self.shape = draw.choice([(), (0,), (1,), (7,), (2, 3), (2, 0), (2, 2, 2)])
        self.vocab = draw.choice([1, 2, 5, 31, 64, 129, 1025, 4500])

        size, rank = (group.size(), group.rank()) if group else (1, 0)
        width = math.ceil(self.vocab / size) + draw.choice([0, 0, 3])
        self.padded = width * size
        self.own = slice(rank * width, (rank + 1) * width)

        partly_masked = torch.rand(self.shape) < 0.6
        maybe_all_masked = torch.rand(self.shape) < draw.choice([0, 0.6])
        self.mask = draw.choice([None, partly_masked, maybe_all_masked])
        self.targets = torch.randint(self.vocab, (*self.shape, draw.choice([1, 1, 4])))
        if self.mask is not None:
            self.targets[~self.mask] = -100
        self.k = draw.choice([None, None, min(self.vocab, draw.choice([1, 5, 70]))])

        sampling = Sampling(
            temperature=draw.choice([1, 0.6, 2]),
            top_k=draw.choice([None, None, 1, 9, 300]),
            top_p=draw.choice([1, 1, 0.37, 0.93]),
        )
        self.rule = {"sampling": sampling, "softcap": draw.choice([None, None, 7.0])}
        self.options = self.rule | {
            "mask": self.mask,
            "shard": VocabShard(group, self.vocab),
            "backend": backend,
            "chunk_size": draw.choice([None, 1, 3]),
        }

    def draw_support(self):
        """With repeats and padding in any slot. Most targets are in their set."""
        support = torch.randint(self.vocab, (*self.shape, self.draw.choice([1, 6, 40])))
        support[torch.rand(support.shape) < 0.3] = -1
        first = self.targets[..., 0]
        support[..., -1] = torch.where(torch.rand(self.shape) < 0.8, first, self.vocab - 1)
        return support if self.mask is None else support.masked_fill(~self.mask[..., None], -100)

    def hide(self, inputs):
        """NaN in the masked rows, which must reach no result."""
        return inputs if self.mask is None else inputs.masked_fill(~self.mask[..., None], math.nan)

    def compare(self, logprobs_op, topk_op, inputs, exact_logits, exact_inputs, **options):
        """Checks the results, and returns our gradients and the exact ones."""
        if self.k:
            top = topk_op(self.k, **self.options)
            ours = [top.logprobs, top.logits]
            mask = torch.ones(self.shape, dtype=torch.bool) if self.mask is None else self.mask
            ids = exact_logits.sort(descending=True, stable=True).indices[..., : self.k]
            assert torch.equal(top.indices, ids * mask[..., None])
            scaled, logprobs, *_ = reference.distribution(exact_logits, **self.rule)
            exact = [x.gather(-1, ids).masked_fill(~mask[..., None], 0) for x in (logprobs, scaled)]
        else:
            entropy = self.draw.random() < 0.5
            support = self.draw_support() if self.draw.random() < 0.35 else None
            untruncated = self.draw.random() < 0.3
            options |= {"entropy": entropy, "support": support, "untruncated": untruncated}
            scores = logprobs_op(self.targets, **self.options, **options)
            ours = [scores.logprobs, scores.untruncated_logprobs, scores.entropy][: 2 + entropy]
            exact = [*reference.scores(exact_logits, self.targets, self.mask, support=support, **self.rule)]
            if support is not None and not untruncated:
                assert ours.pop(1) is None
                exact.pop(1)
        for got, wanted in zip(ours, exact):
            assert_close(got, wanted.float(), atol=1e-5, rtol=1e-6)
        used = self.draw.sample(range(len(ours)), self.draw.randint(1, len(ours)))
        rows = torch.rand(self.shape) < 0.7
        upstream = []
        for i in used:
            has_gradient = rows if ours[i].ndim == rows.ndim else rows[..., None]
            upstream.append(torch.randn(ours[i].shape) * has_gradient)
        gradients = torch.autograd.grad([ours[i] for i in used], inputs, upstream)
        return gradients, reference.gradients([exact[i] for i in used], upstream, exact_inputs)

    def assert_gradient(self, got, wanted, scale):
        """`scale` bounds what was rounded to the input's dtype on the way."""
        tolerance = 2e-5 + torch.finfo(self.dtype).eps * 2 * (float(scale.abs().max()) if scale.numel() else 0)
        assert got.dtype == self.dtype
        assert_close(got.double(), wanted, atol=tolerance, rtol=0)


def strided_copy(logits, draw):
    layout = draw.choice(["contiguous", "offset", "columns", "transposed"])
    if layout == "offset":
        wider = logits.new_zeros([size + 1 for size in logits.shape])
        return wider[(slice(1, None),) * logits.ndim].copy_(logits)
    if layout == "columns":
        return logits.repeat_interleave(2, -1)[..., ::2]
    if layout == "transposed":
        return logits.transpose(0, -1).contiguous().transpose(0, -1).clone()
    return logits.clone()


def check_token_case(seed, backend, group=None):
    case = Case(seed, backend, group)
    whole = (3 * torch.randn(*case.shape, case.padded)).to(case.dtype)
    exact = whole.double().requires_grad_()
    logits = strided_copy(case.hide(whole)[..., case.own], case.draw).requires_grad_()
    before, inplace = logits.detach().clone(), case.draw.random() < 0.3
    (got,), (wanted,) = case.compare(
        lambda *args, **options: token_logprobs(logits, *args, **options),
        lambda *args, **options: token_topk(logits, *args, **options),
        logits,
        exact[..., : case.vocab],
        exact,
        inplace_backward=inplace,
    )
    case.assert_gradient(got, wanted[..., case.own], wanted / 2)
    if not inplace:
        assert_close(logits, before, atol=0, rtol=0, equal_nan=True)


@narrow_tiles()
def check_linear_case(seed, backend, group=None):
    case = Case(seed, backend, group)
    draw = case.draw
    # Multiples of 1/4 make every logit exact in each dtype, so the reference truncates at the same
    # place. Ties abound.
    shapes = [(*case.shape, 6), (case.padded, 6), (case.padded,)][: draw.choice([2, 3])]
    whole = [torch.randint(-6, 7, shape).div(4).to(case.dtype) for shape in shapes]
    exact = [x.double().requires_grad_() for x in whole]
    inputs = [x.clone().requires_grad_() for x in (case.hide(whole[0]), *(x[case.own] for x in whole[1:]))]
    options = {"cache_bytes": draw.choice([0, 60_000, 2**30]), "logits_dtype": draw.choice([None, torch.float32])}
    options["bias"] = inputs[2] if len(inputs) == 3 else None
    logits = torch.nn.functional.linear(*exact)
    got, (*wanted, of_logits) = case.compare(
        lambda *args, **more: linear_logprobs(*inputs[:2], *args, **options, **more),
        lambda *args, **more: linear_topk(*inputs[:2], *args, **options, **more),
        inputs,
        logits[..., : case.vocab],
        [*exact, logits],
    )
    case.assert_gradient(got[0], wanted[0], of_logits.abs().sum(-1))
    for ours, theirs in zip(got[1:], wanted[1:]):
        case.assert_gradient(ours, theirs[case.own], of_logits.reshape(-1, case.padded).abs().sum(0))


def check_native_products():
    """At widths that take both their vector loops and their tails. Small integers make every sum exact."""
    from rlcore.ops._kernels import _native

    hidden, weight = (torch.randint(-4, 5, (rows, 173)).float() for rows in (11, 401))
    columns = torch.randint(401, (11, 5))
    for rows in (hidden, hidden[:3]):
        assert torch.equal(_native.few_rows_product(rows, weight), rows @ weight.T)
    normed = torch.nn.functional.rms_norm(hidden.double(), [173], weight[0].double(), 0.1)
    torch.testing.assert_close(_native.rms_norm(hidden, weight[0], 0.1), normed.float())
    assert torch.equal(_native.sampled_product(hidden, weight.half(), columns), (hidden @ weight.T).gather(1, columns))
    for shape in ((401, 173), (1, 3), (128, 256)):
        matrix = torch.randn(shape).bfloat16()
        assert torch.equal(_native.write_transpose(matrix.new_empty(shape[::-1]), matrix), matrix.T)


class CudaGemms(TorchDispatchMode):
    """The `out_dtype` overloads, which only CUDA has, with the check that torch made before 2.10."""

    def __init__(self, takes_float32_addend):
        super().__init__()
        self.takes_float32_addend = takes_float32_addend
        self.calls = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func not in (torch.ops.aten.mm.dtype, torch.ops.aten.mm.dtype_out, torch.ops.aten.addmm.dtype_out):
            return func(*args, **(kwargs or {}))
        self.calls.add(func.__name__)
        *addend, left, right, out_dtype = args
        assert left.dtype == right.dtype != out_dtype == torch.float32
        product = left.float() @ right.float()
        if not addend:
            return kwargs["out"].copy_(product) if kwargs else product
        if not self.takes_float32_addend and addend[0].dtype != right.dtype:
            raise RuntimeError("self and mat2 must have the same dtype")
        return kwargs["out"].copy_(addend[0] + product)
