"""Losses that act row by row, as people write them, never need all the logits."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, kl_divergence

from benchmarks import yardstick
from ckptwrap.chunked import is_lazy, watch
from tests.chunked.oracle import CLASSES, Tiny, assert_near, batch, chunked, compare


def picked(z, y):
    return z.gather(-1, y.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def entropy(z, _y=None):
    log_probabilities = z.log_softmax(-1)
    return -(log_probabilities.exp() * log_probabilities).sum(-1).mean()


def preference(z, y):
    scores = (picked(z[:, :-1].log_softmax(-1), y[:, 1:]) * (y[:, 1:] >= 0)).sum(-1)
    return -F.logsigmoid(0.1 * (scores[0] - scores[1]))


def by_sequence(z, y):
    return (picked(z, y) - torch.stack([sequence.logsumexp(-1) for sequence in z])).mean()


def in_pieces(z, _y):
    return sum(entropy(piece) for piece in z.reshape(-1, z.shape[-1]).split(70))


def teacher(z):
    return torch.randn(z.shape, generator=torch.Generator(z.device).manual_seed(0), device=z.device)


def ce(z, y, **options):
    return F.cross_entropy(z.flatten(0, 1), y.flatten(), **options)


def tempered_in_place(z, y):
    z = z[:, :-1]
    z.div_(0.7)
    return picked(z.log_softmax(-1), y[:, 1:]).mean()


def padding_zeroed(z, y):
    z[y < 0] = 0.0
    return entropy(z)


def tokens_banned(z, y):
    z[..., [1, 4]] = -1e4
    z[..., -3:] = -1e4
    return entropy(z.masked_fill(torch.arange(z.shape[-1]) == 7, -1e4))


def smoothed_by_hand(z, y):
    target = torch.zeros_like(z).scatter_(-1, y.clamp(min=0).unsqueeze(-1), 0.9) + 0.1 / z.shape[-1]
    return -(target * z.log_softmax(-1)).sum(-1).mean()


def jensen_shannon(z, _y):
    own, other = z.log_softmax(-1), (z.detach() * 2).log_softmax(-1)
    mixed = torch.logaddexp(own, other) - 0.693
    return F.kl_div(mixed, own, reduction="batchmean", log_target=True)


def learnt_temperature(z, y):
    temperature = torch.tensor(2.0, requires_grad=True)
    (gradient,) = torch.autograd.grad(ce(z / temperature, y), temperature, retain_graph=True)
    assert not is_lazy(gradient)
    return ce(z / temperature, y) * gradient


def with_new_data(z, y):
    z.data = z.data / 2
    return entropy(z)


def changed_through_an_alias(z, y):
    shift = torch.rand(z.shape[-1], requires_grad=True) * z[0, 0].sum()
    shift.type_as(z).mul_(2)
    return entropy(z + shift)


def with_a_bias(z, y):
    bias = z.new_zeros(z.shape[-1])
    bias[3] = -10
    return entropy(z + bias)


def copied_out(z, y):
    last = torch.zeros(z[:, -1].shape)
    last[:] = z[:, -1]
    return last.mean() * torch.tensor([z[0, 0, 1], z[0, 0, 2]]).sum()


LOSSES = {
    "mixture": lambda z, y: entropy(torch.stack([z.log_softmax(-1), (z * 2).log_softmax(-1)]).logsumexp(0)),
    "categorical kl": lambda z, y: kl_divergence(Categorical(logits=z), Categorical(logits=z.detach() * 2)).mean(),
    "binary": lambda z, y: F.binary_cross_entropy_with_logits(z, (z.detach() * 2).sigmoid()),
    "new data": with_new_data,
    "changed through an alias": changed_through_an_alias,
    "a bias": with_a_bias,
    "copied out": copied_out,
    "no token": lambda z, y: z[y > 9999].sum() + entropy(z),
    "broadcast by hand": lambda z, y: picked(z - z.logsumexp(-1, keepdim=True).expand_as(z), y).mean(),
    "several indices each": lambda z, y: z[0][torch.arange(z.shape[1])[:, None], y.T.clamp(min=0)].square().mean(),
    "preference": preference,
    "by sequence": by_sequence,
    "in pieces": in_pieces,
    "entropy": entropy,
    "entropy from logsumexp": lambda z, y: (z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)).mean(),
    "categorical": lambda z, y: Categorical(logits=z).log_prob(y.clamp(min=0)).mean(),
    "categorical entropy": lambda z, y: Categorical(logits=z).entropy().mean(),
    "nll": lambda z, y: F.nll_loss(z.log_softmax(-1).flatten(0, 1), y.flatten()),
    "weighted nll": lambda z, y: F.nll_loss(z.transpose(1, 2).log_softmax(1), y, torch.rand(z.shape[-1])),
    "z-loss": lambda z, y: ce(z, y) + z.logsumexp(-1).square().mean(),
    "two cross-entropies": lambda z, y: ce(z, y) + ce(z / 2, y, label_smoothing=0.1),
    "kl": lambda z, y: F.kl_div((z / 2).log_softmax(-1), teacher(z).softmax(-1), reduction="batchmean"),
    "reverse kl": lambda z, y: F.kl_div(teacher(z).log_softmax(-1), z.softmax(-1), reduction="sum"),
    "masked kl": lambda z, y: F.kl_div(z.log_softmax(-1), teacher(z).softmax(-1), reduction="none")[y >= 0].sum(),
    "jensen-shannon": jensen_shannon,
    "soft targets": lambda z, y: F.cross_entropy(z.flatten(0, 1), teacher(z).flatten(0, 1).softmax(-1)),
    "soft targets by hand": lambda z, y: -(teacher(z).softmax(-1) * z.log_softmax(-1)).mean(),
    "top of a teacher": lambda z, y: z.log_softmax(-1).gather(-1, teacher(z).topk(4).indices).mean(),
    "squared error": lambda z, y: F.mse_loss(z, teacher(z)),
    "accuracy": lambda z, y: ce(z, y) * (1 + (z.argmax(-1) == y).float().mean()),
    "top five": lambda z, y: z.topk(5).values.mean() + z.max(-1).values.square().mean(),
    "sorted": lambda z, y: z.sort(descending=True).values.softmax(-1).cumsum(-1)[..., :3].sum(),
    "statistics": lambda z, y: z.mean() + z.abs().max() + z.std(-1).mean() + z.norm() + z.square().sum((1, 2))[0],
    "mean over tokens": lambda z, y: z.softmax(-1).mean((0, 1)).square().sum(),
    "boolean index": lambda z, y: F.cross_entropy(z[y > 5], y[y > 5]),
    "one index each": lambda z, y: z[0].log_softmax(-1)[torch.arange(z.shape[1]), y[1]].mean(),
    "selected tokens": lambda z, y: entropy(z.index_select(1, torch.tensor([5, 2, 70]))),
    "last token": lambda z, y: entropy(z[:, -1]) + z[0, 3, 5],
    "some classes": lambda z, y: z[..., [3, 8]].log_softmax(-1).mean() + z[..., 2].mean(),
    "halves": lambda z, y: entropy(torch.cat(z.chunk(2, 1)[::-1])) + entropy(z.roll(1, 1) - z),
    "stable by hand": lambda z, y: (z - z.max(-1, keepdim=True).values).exp().sum(-1).log().mean(),
    "expected value": lambda z, y: (z.softmax(-1) @ torch.rand(z.shape[-1], 2)).square().mean(),
    "tempered in place": tempered_in_place,
    "padding zeroed": padding_zeroed,
    "tokens banned": tokens_banned,
    "smoothed by hand": smoothed_by_hand,
    "learnt temperature": learnt_temperature,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
def test_loss_matches_plain_without_the_logits(name, device):
    tokens, labels = batch(device)
    with device:
        report = compare(Tiny(), lambda model: LOSSES[name](model(tokens), labels))
    assert report.chunked
    assert report.materialised == []


WITH_A_REAL_TEACHER = {"kl", "reverse kl", "masked kl", "soft targets", "soft targets by hand", "squared error"}


@pytest.mark.parametrize("name", sorted(LOSSES.keys() - WITH_A_REAL_TEACHER - {"top of a teacher"}))
def test_nothing_of_the_logits_size_is_made_in_forward_or_backward(name):
    head, hidden = chunked(nn.Linear(8, 512)), torch.randn(3, 1400, 8)
    labels = torch.randint(512, hidden.shape[:-1])
    assert yardstick.peak_bytes(head, lambda: LOSSES[name](head(hidden), labels)) < 0.5 * 4 * 512 * labels.numel()


@settings(max_examples=40)
@given(names=st.lists(st.sampled_from(list(LOSSES)), min_size=2, max_size=3), is_capped=st.booleans())
def test_several_losses_on_the_same_logits(names, is_capped):
    torch.manual_seed(0)
    tokens, labels = batch()

    def step(model):
        logits = 3 * model(tokens).tanh() if is_capped else model(tokens)
        return sum(LOSSES[name](logits.clone(), labels).abs() for name in names)

    assert compare(Tiny(tied=is_capped), step, 3e-5).materialised == []


@pytest.mark.parametrize("name", ["preference", "z-loss", "kl", "soft targets", "nll", "entropy"])
def test_under_autocast(name, device):
    tokens, labels = batch(device)

    def step(model):
        with device, torch.autocast(device.type, torch.bfloat16):
            return LOSSES[name](model(tokens), labels)

    assert compare(Tiny().to(device), step, 4e-2).materialised == []


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", sorted(LOSSES.keys() - {"learnt temperature"}))
def test_scoring_without_gradients(name, context):
    plain, (tokens, labels), results = Tiny(), batch(), []
    for model in (plain, chunked(plain)):
        torch.manual_seed(0)
        with context(), watch() as report:
            results.append(LOSSES[name](model(tokens), labels))
    assert_near(results[1], results[0])
    assert report.chunked
    assert report.materialised == []


def test_a_few_tokens_without_gradients_get_real_logits():
    with torch.no_grad():
        assert not is_lazy(chunked(Tiny())(batch()[0][:, :1]))


def test_a_teacher_with_a_chunked_head():
    (tokens, _), plain = batch(), Tiny()
    teachers = iter([plain, chunked(plain)])

    def step(model):
        with torch.no_grad():
            target = (next(teachers)(tokens) / 2).softmax(-1)
        return F.kl_div((model(tokens) / 2).log_softmax(-1), target, reduction="batchmean")

    assert compare(Tiny(), step).materialised == []


def test_backward_computes_the_logits_once_for_all_losses():
    plain, hidden = nn.Linear(8, CLASSES), torch.randn(3, 128, 8, requires_grad=True)
    ours, labels = chunked(plain), torch.randint(CLASSES, (3, 128))

    def flops(head):
        return yardstick.flops(lambda: entropy(z := head(hidden)) + picked(z.log_softmax(-1), labels).mean())

    assert 3 * flops(ours) == 5 * flops(plain)  # once for each loss, once again, and two products for gradients


def test_a_cross_entropy_beside_another_loss_soon_stops_summing_gradients_in_forward():
    head, hidden = chunked(nn.Linear(8, CLASSES)), torch.randn(3, 128, 8, requires_grad=True)
    labels = torch.randint(CLASSES, (3, 128))
    first, second = (yardstick.flops(lambda: LOSSES["z-loss"](head(hidden), labels)) for _ in range(2))
    assert 5 * first == 7 * second


def test_a_lazy_gradient_never_becomes_a_grad():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, shift):
            return logits + shift

        @staticmethod
        def backward(ctx, gradient):
            return gradient, gradient * 1

    plain, (tokens, _), grads = Tiny(), batch(), []
    for model in (plain, chunked(plain)):
        shift = torch.zeros(*tokens.shape, CLASSES, requires_grad=True)
        with watch():
            entropy(Scale.apply(model(tokens), shift)).backward()
        grads.append(shift.grad)
    assert not is_lazy(grads[1])
    assert_near(*grads)


def test_labels_may_change_before_backward():
    tokens, labels = batch()

    def step(model):
        mask = labels >= 0
        loss = (model(tokens) + mask[..., None] * torch.arange(2.0).sum()).logsumexp(-1).square().mean()
        shifted = model(tokens) + (shift := mask[..., None].float())
        shift.zero_()
        return loss + shifted.logsumexp(-1).square().mean()

    assert compare(Tiny(), step).materialised == []


@pytest.mark.parametrize("length", [129, 130, 258])
def test_every_pass_gives_a_logit_the_same_bits(length, device):
    """A product of one or two rows rounds otherwise, and then a row's own maximum would not be found in it."""
    logits = chunked(nn.Linear(256, 2048, device=device))(torch.randn(length, 256, device=device))
    highest = logits[1:].amax(-1, keepdim=True)
    assert (logits == F.pad(highest, (0, 0, 1, 0))).any(-1)[1:].all()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_an_operand_may_change_after_a_scoring_pass_has_used_it(context):
    plain, (tokens, _), results = Tiny(), batch(), []
    for model in (plain, chunked(plain)):
        with context():
            shifted = model(tokens) + (mask := torch.zeros(*tokens.shape, CLASSES))
            mask += 1
            results.append(shifted.logsumexp(-1))
    assert_near(*results)


def test_a_real_tensor_of_the_logits_size_is_reported():
    with watch() as report:
        torch.randn_like(chunked(Tiny())(batch()[0]))
    assert [place.split()[0] for place in report.materialised] == ["randn_like"]
