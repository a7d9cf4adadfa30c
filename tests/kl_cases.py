"""Seeded random calls with a teacher or a rest, checked against float64. Every rank draws the same case."""

import math

import torch
from torch.nn.functional import linear
from torch.testing import assert_close

from rlcore.ops import Sampling, linear_kl, linear_logprobs, token_logprobs
from tests import reference
from tests.op_cases import Case, narrow_tiles, strided_copy


def exact_kl(logits, teacher_logits, direction="reverse", temperature=1.0, softcap=None, teacher_softcap=None):
    student = reference.distribution(logits, Sampling(temperature), softcap)[2]
    teacher = reference.distribution(teacher_logits, Sampling(temperature), teacher_softcap)[2]
    p, q = (student, teacher) if direction == "reverse" else (teacher, student)
    return (p.exp() * (p - q).masked_fill(p.isneginf(), 0)).sum(-1)


def exact_rest(logprobs, targets, marked):
    is_marked = ((targets[..., None] == torch.arange(logprobs.shape[-1])) & marked[..., None]).any(-2)
    empty = is_marked.all(-1, keepdim=True)
    rest = logprobs.masked_fill(is_marked & ~empty, -math.inf).logsumexp(-1)
    return rest.masked_fill(empty[..., 0], -math.inf)


def _head(case, width, dtype):
    """Hidden states, weight and perhaps a bias. Multiples of 1/4 make every logit exact in each dtype."""
    shapes = [(*case.shape, width), (case.padded, width), (case.padded,)][: case.draw.choice([2, 3])]
    return [torch.randint(-6, 7, shape).div(4).to(dtype) for shape in shapes]


def _own_part(case, head):
    return [x.clone() for x in (case.hide(head[0]), *(x[case.own] for x in head[1:]))]


def _masked(case, values):
    return values if case.mask is None else values.masked_fill(~case.mask, 0)


def _gradients(case, ours, exact, inputs, exact_inputs):
    """Checks the results. Returns both gradients, through some of the results and some of the rows."""
    for got, wanted in zip(ours, exact, strict=True):
        assert_close(got, wanted.float(), atol=1e-5, rtol=1e-6)
    used = case.draw.sample(range(len(ours)), case.draw.randint(1, len(ours)))
    upstream = []
    for i in used:
        rows = torch.rand(case.shape) < 0.7
        upstream.append(torch.randn(ours[i].shape) * (rows if ours[i].ndim == rows.ndim else rows[..., None]))
    got = torch.autograd.grad([ours[i] for i in used], inputs, upstream)
    return got, reference.gradients([exact[i] for i in used], upstream, exact_inputs)


def _scores_and_rest(case, op, logits):
    """The op's scores, and pairs of ours and the exact ones. There is a rest unless the softmax is truncated."""
    marked = torch.rand(case.targets.shape) < 0.7
    support = case.draw_support() if case.draw.random() < 0.15 else None
    scores = op(case.targets, entropy=True, rest_of=marked, support=support, **case.options)
    logprobs, _, entropy = reference.scores(logits, case.targets, case.mask, support=support, **case.rule)
    pairs = [(scores.logprobs, logprobs), (scores.entropy, entropy)]
    sampling = case.rule["sampling"]
    if support is None and sampling.top_p == 1 and sampling.top_k is None:
        assert scores.rest_logprobs is not None
    if scores.rest_logprobs is not None:
        whole = reference.distribution(logits, support=support, **case.rule)[1]
        pairs.append((scores.rest_logprobs, _masked(case, exact_rest(whole, case.targets, marked))))
    return scores, pairs


def _seldom_truncate(case):
    if case.draw.random() < 0.7:
        case.rule["sampling"] = case.options["sampling"] = Sampling(case.rule["sampling"].temperature)


def check_rest_case(seed, backend, group=None):
    case = Case(seed, backend, group)
    _seldom_truncate(case)
    whole = (3 * torch.randn(*case.shape, case.padded)).to(case.dtype)
    exact = whole.double().requires_grad_()
    logits = strided_copy(case.hide(whole)[..., case.own], case.draw).requires_grad_()
    _, pairs = _scores_and_rest(
        case, lambda *args, **options: token_logprobs(logits, *args, **options), exact[..., : case.vocab]
    )
    (got,), (wanted,) = _gradients(case, *zip(*pairs), logits, exact)
    case.assert_gradient(got, wanted[..., case.own], wanted / 2)


@narrow_tiles()
def check_kl_case(seed, backend, group=None):
    """`linear_kl` alone, or the divergence beside the logprobs."""
    case = Case(seed, backend, group)
    _seldom_truncate(case)
    draw = case.draw
    student = _head(case, 6, case.dtype)
    teacher = _head(case, draw.choice([3, 6, 7]), draw.choice([case.dtype, torch.float32, torch.bfloat16]))
    exact = [x.double().requires_grad_() for x in student]
    inputs, frozen = [x.requires_grad_() for x in _own_part(case, student)], _own_part(case, teacher)
    if draw.random() < 0.3:  # a teacher without the padding rows
        frozen[1:] = [x[: max(0, case.vocab - case.own.start)] for x in frozen[1:]]

    direction, temperature = draw.choice(["reverse", "forward"]), case.rule["sampling"].temperature
    softcaps = {"softcap": case.rule["softcap"], "teacher_softcap": draw.choice([None, None, 4.0])}
    options = {
        "bias": inputs[2] if len(inputs) == 3 else None,
        "teacher_bias": frozen[2] if len(frozen) == 3 else None,
        "teacher_softcap": softcaps["teacher_softcap"],
        "cache_bytes": draw.choice([0, 60_000, 200_000, 2**30]),
        "logits_dtype": draw.choice([None, torch.float32]),
    }
    logits, teacher_logits = linear(*exact), linear(*(x.double() for x in teacher))
    real = logits[..., : case.vocab]
    wanted_kl = _masked(case, exact_kl(real, teacher_logits[..., : case.vocab], direction, temperature, **softcaps))
    if draw.random() < 0.5:
        options |= {name: value for name, value in case.options.items() if name != "sampling"}
        kl = linear_kl(*inputs[:2], *frozen[:2], direction=direction, temperature=temperature, **options)
        pairs = [(kl, wanted_kl)]
    else:
        options |= {"teacher_hidden": frozen[0], "teacher_weight": frozen[1], "kl_direction": direction}
        scores, pairs = _scores_and_rest(
            case, lambda *args, **more: linear_logprobs(*inputs[:2], *args, **options, **more), real
        )
        pairs.append((scores.teacher_kl, wanted_kl))

    got, (*wanted, of_logits) = _gradients(case, *zip(*pairs), inputs, [*exact, logits])
    case.assert_gradient(got[0], wanted[0], of_logits.abs().sum(-1))
    for ours, theirs in zip(got[1:], wanted[1:]):
        case.assert_gradient(ours, theirs[case.own], of_logits.reshape(-1, case.padded).abs().sum(0))
