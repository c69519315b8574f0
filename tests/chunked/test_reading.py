"""Code that does something else with the logits, or with their gradient, sees what it would without chunking."""

import copy
import inspect
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ckptwrap.chunked import is_lazy, watch
from ckptwrap.errors import CheckpointError
from tests.chunked.oracle import CLASSES, Tiny, assert_chunked, assert_near, batch, chunked, compare

pytestmark = pytest.mark.filterwarnings("ignore:all the logits")


def ce(logits, labels):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten())


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda _, logits: logits * 3)
    backward = staticmethod(lambda _, gradient: gradient)


def masked(z, y):
    earlier_view, earlier_copy = z[:], z * 1
    z[..., 0] = -5.0
    return ce(earlier_view, y) + ce(earlier_copy, y)


def partly_scaled(z, y):
    z[:, :10].mul_(2)
    return ce(z, y)


def hooked(hook):
    def loss(z, y):
        z = z.tanh()
        result = ce(z[:, :3], y[:, 7:10])
        z.register_hook(hook)
        return result

    return loss


def hooked_square(z, y):
    z = z[:, :3]
    z.register_hook(lambda gradient: gradient.transpose(0, 1))
    return ce(z, y[:, 7:10])


def as_complex(z):
    return torch.view_as_complex(z[..., 1:].contiguous().unflatten(-1, (-1, 2)))


def turned(z, y):
    z = z[..., 1:].contiguous()
    torch.view_as_complex(z.unflatten(-1, (-1, 2))).mul_(1j)
    return ce(z, y.clamp(max=CLASSES - 2))


STAYING_LAZY = {
    "slice of classes": lambda z, y: ce(z[..., 1:], y.clamp(max=CLASSES - 2)),
    "scale per class": lambda z, y: ce(z * torch.rand(CLASSES), y),
    "rounding division": lambda z, y: ce(z + z.div(0.5, rounding_mode="floor"), y),
    "assignment": masked,
    "in place on a part": partly_scaled,
    "custom backward": lambda z, y: ce(StraightThrough.apply(z), y),
    "scaling hook": hooked(lambda gradient: gradient * 2),
    "in-place hook": hooked(lambda gradient: gradient.clamp_(min=0)),
    "hook that moves rows": hooked_square,
}
FORCING = {
    "repeated tokens": lambda z, y: ce(z[:1].expand(6, -1, -1), y.repeat(2, 1)),
    "classes on another axis": lambda z, y: F.cross_entropy(z, y[:, -CLASSES:]),
    "rows cut in two": lambda z, y: ce(z.view(-1)[1 : 1 + 200 * CLASSES].view(200, CLASSES), y[1:]),
    "softmax over tokens": lambda z, y: ce(z.softmax(1), y),
    "noise in place": lambda z, y: ce(z + z.detach().clone().normal_(), y),
    "hook over tokens": hooked(lambda gradient: gradient.cumsum(1)),
    "complex view": lambda z, y: as_complex(z).abs().mean(),
    "complex view changed in place": turned,
    "conjugate": lambda z, y: z.cumsum(-1, dtype=torch.complex64).conj().mul(1j).real.square().mean(),
    "jagged": lambda z, y: torch.nested.as_nested_tensor([z[0, :9], z[1]], layout=torch.jagged).values().exp().mean(),
    "nested": lambda z, y: torch.nested.as_nested_tensor(z).to_padded_tensor(0).exp().mean(),
}


@pytest.mark.parametrize("name", STAYING_LAZY)
def test_unusual_uses_that_act_row_by_row_stay_lazy(name, device):
    tokens, labels = batch(device)
    with device:
        assert not compare(Tiny(), lambda model: STAYING_LAZY[name](model(tokens), labels)).materialised


@pytest.mark.parametrize("name", FORCING)
@pytest.mark.filterwarnings("ignore:Casting complex values", "ignore:The PyTorch API of nested tensors")
def test_other_uses_get_real_values_and_gradients(name, device):
    tokens, labels = batch(device)
    with device:
        assert compare(Tiny(), lambda model: FORCING[name](model(tokens), labels)).materialised


def in_inference_mode(z):
    with torch.inference_mode():
        return z[:, 1:].reshape(-1, CLASSES).double().softmax(-1)


READERS = {
    "storage": lambda z: torch.tensor(z.detach().untyped_storage().nbytes()),
    "any of no dimensions": lambda z: (z > 0).any(()),
    "negated view": lambda z: torch._neg_view(z) + 0,
    "argmax": lambda z: z.argmax(-1),
    "tolist": lambda z: torch.tensor(z.tolist()),
    "numpy": lambda z: torch.from_numpy(z.detach().numpy()),
    "item": lambda z: torch.tensor(z[1, 2, 3].item()),
    "data": lambda z: z.data + 0,
    "pickle": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "cat": lambda z: torch.cat(z.split(2)[::-1]),
    "integers": lambda z: (z * 9).long(),
    "bits": lambda z: z.detach().view(torch.int32),
    "transpose_": lambda z: z.clone().transpose_(0, 2).unsqueeze_(0) + 0,
    "detach_": lambda z: z.clone().detach_() + 0,
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("name", READERS)
def test_reading_after_backward_gives_the_plain_values(name):
    plain, (tokens, labels) = Tiny(), batch()
    logits = chunked(plain)(tokens) / 2
    ce(logits, labels).backward()
    torch.testing.assert_close(READERS[name](logits), READERS[name](plain(tokens) / 2), rtol=1e-6, atol=1e-7)


def assigned(z):
    real = z.new_empty(())
    real.data = z
    return real


def assigned_in_inference_mode(z):
    with torch.inference_mode():
        return assigned(z * 2)


def assigned_and_changed(z):
    z = z.detach()
    real = assigned(z[1:, 3:]).mul_(2)
    return torch.cat([z.add_(1).flatten(), real.flatten()])


def swapped(z):
    torch.utils.swap_tensors(real := z.new_empty(()), z.detach())
    return real


TAKING_THE_STORAGE = {
    "data": assigned,
    "data in inference mode": assigned_in_inference_mode,
    "data that is then changed": assigned_and_changed,
    "set_": lambda z: z.new_empty(()).set_(z.detach()),
    "set_ with a layout": lambda z: z.new_empty(()).set_(z.detach(), 2, (5,), (3,)),
    "set_ on the storage": lambda z: z.new_empty(()).set_(z.untyped_storage()),
    "swap_tensors": swapped,
    "Parameter": nn.Parameter,
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
}


@pytest.mark.parametrize("name", TAKING_THE_STORAGE)
def test_a_tensor_that_takes_the_logits_storage_has_their_values(name, device):
    plain, (tokens, _) = Tiny().to(device), batch(device)
    expected, found = (TAKING_THE_STORAGE[name](model(tokens)) + 1 for model in (plain, chunked(plain)))
    assert_near(found.detach(), expected.detach())


BATCHED = {
    "token losses": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten(), reduction="none")[7:10],
    "cross-entropy": ce,
    "rows' results": lambda z, y: z.tanh().logsumexp(-1),
    "the logits": lambda z, y: z.sin(),
}


@pytest.mark.parametrize("by_vmap", [False, True])
@pytest.mark.parametrize("name", BATCHED)
def test_batched_gradients_are_real_and_right(name, by_vmap, device):
    def gradients(model):
        output, weights = BATCHED[name](model(tokens), labels), [*model.parameters()]
        upstream = torch.randn(3, *output.shape, generator=torch.Generator().manual_seed(0)).to(device)
        if by_vmap:
            return torch.vmap(lambda one: torch.autograd.grad(output, weights, one))(upstream)
        return torch.autograd.grad(output, weights, upstream, is_grads_batched=True)

    plain, (tokens, labels) = Tiny().to(device), batch(device)
    for found, expected in zip(gradients(chunked(plain)), gradients(plain), strict=True):
        assert not is_lazy(found)
        assert_near(found, expected)


@pytest.mark.parametrize("changed", ["mask", "weight", "input"])
def test_a_change_that_torch_does_not_count_is_refused_in_backward(changed, device):
    head, hidden = chunked(nn.Linear(8, 1024, device=device)), torch.randn(300, 8, device=device)
    mask = torch.zeros(300, 1024, device=device)
    mask[:, 512:] = -torch.inf
    loss = ce(head(hidden) + mask, torch.randint(512, (300,), device=device))
    loss.backward(retain_graph=True)
    {"mask": mask, "weight": head.weight, "input": hidden}[changed].data.zero_()
    with pytest.raises(CheckpointError, match=r"changed in place.*pass a copy"):
        loss.backward()


def test_a_small_numpy_buffer_may_be_refilled_before_backward():
    tokens, labels = batch()

    def step(model):
        buffer = torch.linspace(-3, 0, CLASSES).numpy()
        loss = ce(model(tokens) + torch.from_numpy(buffer), labels)
        buffer[:] = 0
        return loss

    assert_chunked(compare(Tiny(), step))


def test_printing_shows_values():
    plain, hidden = nn.Linear(2, 3), torch.ones(2)
    assert str(chunked(plain)(hidden).detach()) == str(plain(hidden).detach())


def test_gradient_with_respect_to_the_logits():
    plain, (tokens, labels) = Tiny(), batch()
    results = []
    for model in (plain, chunked(plain)):
        logits = model(tokens)
        logits.retain_grad()
        (2 * ce(logits[:, :-1].tanh(), labels[:, 1:])).backward()
        results.append(logits.grad)
    assert_near(results[1], results[0])


def test_in_place_change_is_seen_by_views_and_not_by_copies():
    tokens, labels = batch()

    def step(model):
        logits = model(tokens)
        view = logits[:, 1:]
        logits /= 4
        return ce(view, labels[:, 1:])

    assert_chunked(compare(Tiny(), step))
    logits = chunked(Tiny())(tokens)
    earlier = logits.clone()
    assert torch.equal(logits.mul_(2), earlier * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_head_inside_torchs_checkpoint(reentrant):
    hidden, labels = torch.randn(300, 8, requires_grad=True), torch.randint(9, (300,))

    def step(head):
        return checkpoint(lambda x: ce(head(x).tanh(), labels), hidden, use_reentrant=reentrant)

    report = compare(nn.Linear(8, 9), step)
    assert report.chunked and not report.materialised


def test_subclass_keeps_its_own_forward():
    class Normed(nn.Linear):
        def forward(self, hidden):
            return F.linear(hidden, F.normalize(self.weight), bias=self.bias) * 4

    hidden, labels = torch.randn(300, 8), torch.randint(9, (300,))
    assert_chunked(compare(Normed(8, 9), lambda head: ce(head(hidden), labels)))


CHANGES = {
    "step": lambda model: torch.optim.SGD(model.parameters()).step(),
    "fused step": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "data": lambda model: model.head.weight.data[5, 3].add_(1e-3),
    "negated data": lambda model: model.head.weight.data.neg_(),
    "bias": lambda model: model.head.bias.data[-1].zero_(),
    "freed": lambda model: model.head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_reading_after_the_head_changed_is_refused(name, device):
    model, (tokens, labels) = chunked(Tiny().to(device)), batch(device)
    unread, read = model(tokens), model(tokens)
    expected = torch.tensor(read.tolist(), device=device)
    ce(unread, labels).backward()
    CHANGES[name](model)
    assert torch.equal(read, expected)
    for use in (torch.sum, lambda logits: ce(logits, labels)):
        with pytest.raises(CheckpointError, match="Read them earlier"):
            use(unread)


def test_resizing_is_refused():
    with pytest.raises(CheckpointError, match="resize_"):
        chunked(Tiny())(batch()[0]).detach().resize_(3)


def test_watch_names_the_operation_and_its_line_and_covers_only_its_block_and_thread():
    model, (tokens, labels) = chunked(Tiny()), batch()
    with watch() as outer:
        ce(logits := model(tokens), labels)
        with watch() as inner:
            model(tokens).cumsum(1)
            line = inspect.currentframe().f_lineno - 1
        thread = threading.Thread(target=lambda: ce(model(tokens), labels))
        thread.start()
        thread.join()
    logits.sum()
    expected = [f"cumsum at {__file__}:{line} (`model(tokens).cumsum(1)`)"]
    assert (outer.chunked, outer.materialised) == (1, expected)
    assert (inner.chunked, inner.materialised) == (0, expected)


def test_outside_planning_a_warning_names_the_line():
    with pytest.warns(UserWarning, match=r"needed for cumsum at .*test_reading.py:\d+"):
        chunked(Tiny())(batch()[0]).cumsum(1)


@pytest.mark.parametrize("fused", [False, True])
def test_logits_of_another_loss_can_be_read_after_the_optimizers_step(fused):
    plain, (tokens, _) = Tiny(), batch()
    logits = (model := chunked(plain))(tokens)
    logits.logsumexp(-1).mean().backward()
    torch.optim.AdamW(model.parameters(), 1.0, fused=fused).step()
    assert_near(logits.amax(-1), plain(tokens).amax(-1))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CHANGES)
def test_logits_without_a_graph_outlast_any_change(name, context):
    plain, (tokens, labels) = Tiny(), batch()
    model = chunked(plain)
    with context():
        logits = model(tokens)
    ce(model(tokens), labels).backward()
    CHANGES[name](model)
    assert is_lazy(logits)
    assert_near(logits.logsumexp(-1), plain(tokens).logsumexp(-1))
