"""A step that depends on values gets the real ones, a stated assumption, or an error that names the line."""

import pytest
import torch
from torch import nn

import ckptwrap
from tests.dry_run.test_estimate import _this_machine_has_no_gpu, estimate  # noqa: F401
from tests.planning.models import peak

pytestmark = pytest.mark.usefixtures("dry_kernels")


def with_loss(loss):
    def build():
        model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), torch.randn(512, 64)
        return model, lambda: loss(model(x))

    return build


def place_of(function):
    return f"test_values.py:{function.__code__.co_firstlineno}"


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y[: (y > 0).sum().item()].sum(),
        lambda y: y[: int(y.max())].sum(),
        lambda y: y[: int(512 * y.sigmoid().mean().item())].repeat(1, 8).exp().sum(),
        lambda y: y.sum() * len(y[0].tolist()),
        lambda y: y.sum() * len(y.detach().numpy()),
        lambda y: y.sum() * len(y.detach().unique()),
        lambda y: y.repeat_interleave((y[:, 0] > 0).long(), 0).sum(),
    ],
)
def test_a_size_from_computed_values_is_an_error(loss):
    with pytest.raises(ckptwrap.CheckpointError, match=f"^{place_of(loss)} needs [^\n]*$"):
        estimate(with_loss(loss))


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda y: y.sum() if y.isnan().any() else y.mean(), "false"),
        (lambda y: y.repeat(1, 8).exp().sum() if y.isfinite().all() else y.sum(), "true"),
        (lambda y: torch.distributions.Normal(y, y.exp(), validate_args=True).entropy().sum(), "true"),
        (lambda y: y.sum() * (1 + y.mean().item()), "to be 0"),
        (lambda y: y[y[:, 0] > -100].exp().sum(), "everything"),
        (lambda y: y[torch.where(y[:, 0] > -100)].exp().sum(), "everything"),
        (lambda y: y.gather(1, y.topk(2).indices).sum(), "balanced"),
        (lambda y: y[torch.arange(512) % 2 == 0].exp().sum(), "a padded one"),
    ],
)
def test_an_assumption_is_stated_and_is_right_where_it_holds(loss, words):
    result = estimate(build := with_loss(loss))
    assert [note for note in result.notes if words in note and place_of(loss) in note]
    assert result.activations_bytes == pytest.approx(peak(*build()), rel=0.01)


@pytest.mark.parametrize(
    "choose",
    [
        lambda y: y.topk(3).indices,
        lambda y: y.argmax(-1),
        lambda y: y.max(-1, keepdim=True).indices,
        lambda y: y.argsort(descending=True)[:, :2],
        lambda y: y.T.topk(3, 0).indices,
        lambda y: y.softmax(-1).multinomial(2),
    ],
)
def test_every_expert_gets_as_many_tokens(choose):
    counts = set()

    def loss(y):
        counts.update(choose(y).flatten().bincount(minlength=64).tolist())
        return y.sum()

    estimate(with_loss(loss))
    assert len(counts) == 1 and min(counts) > 0


def test_masked_select_is_counted_at_its_largest():
    result = estimate(build := with_loss(lambda y: y.masked_select(y > -100).exp().sum()))
    assert "everything" in str(result) and result.activations_bytes >= peak(*build())


def test_a_loop_that_waits_for_a_value_ends(monkeypatch):
    monkeypatch.setattr("ckptwrap.dry_run.running.assumptions._MOST_READS", 50)

    def loss(y):
        while not y.norm() < 1:
            y = y / 2
        return y.sum()

    assert "taken to be true" in str(estimate(with_loss(loss)))


def test_an_error_after_a_guess_names_where_that_was():
    def loss(y):
        return y.sum() * (1 / y.mean().item())

    with pytest.raises(ckptwrap.CheckpointError, match=r"ZeroDivisionError.* at test_values.py:\d+"):
        estimate(with_loss(loss))


def test_backward_may_not_read_values_either():
    def loss(y):
        y.register_hook(lambda gradient: gradient * len(gradient.tolist()))
        return y.exp().sum()

    with pytest.raises(ckptwrap.CheckpointError, match="a tensor's contents"):
        estimate(with_loss(loss))


@torch.library.custom_op("ckptwrap_tests::doubled", mutates_args=(), device_types="cpu")
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x, x])


def test_another_packages_operator_is_sized_by_its_fake_kernel():
    def build():
        model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))), torch.ones(2**24, 64)
        return model, lambda: model(doubled(x)).sum()

    with pytest.raises(ckptwrap.CheckpointError, match=r"test_values.py:\d+ calls .*doubled.*register_fake"):
        estimate(build, gpu="H100")
    doubled.register_fake(lambda x: x.new_empty(2 * len(x), 64))
    assert estimate(build, gpu="H100").profile.blocks[0].flops == 2 * 2**25 * 64 * 64
