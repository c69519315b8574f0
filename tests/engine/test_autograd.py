"""Every way of asking for gradients."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from ckptwrap import checkpoint_wrapper
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, every_keep

pytestmark = every_keep


def grad_of_inputs_and_weights(model):
    x = batch(model)
    return torch.autograd.grad(model(x).sum(), [x, *model.parameters()])


def two_backwards(model):
    y = model(x := batch(model))
    backward(y, retain_graph=True)
    backward(y * 2)
    return x.grad


def third_derivative(model):
    y = model(x := batch(model))
    for _ in range(2):
        (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    backward(y)
    return x.grad


def repeated_calls(model):
    hidden = x = batch(model)
    for _ in range(3):
        hidden = hidden + model(hidden)
    backward(hidden)
    return x.grad


def backwards_out_of_order(model):
    for y in [model(batch(model)) for _ in range(3)]:
        backward(y)


def only_some_inputs(model):
    backward(model(batch(model)), inputs=[model[0].weight])


def batched_jacobian(model):
    return torch.autograd.functional.jacobian(model, batch(model, WIDTH))


def substitute_weights(model):
    weights = {name: weight * 2 for name, weight in model.named_parameters()}
    backward(torch.func.functional_call(model, weights, batch(model)))


def gradient_hook(model):
    seen = []
    with model[0].weight.register_hook(seen.append):
        backward(model(batch(model)) @ model[0].weight)
    return seen


def under_save_on_cpu(model):
    with torch.autograd.graph.save_on_cpu():
        y = model(batch(model))
    backward(y)


@pytest.mark.parametrize(
    "run",
    [
        *(grad_of_inputs_and_weights, two_backwards, third_derivative, repeated_calls, backwards_out_of_order),
        *(only_some_inputs, batched_jacobian, substitute_weights, gradient_hook, under_save_on_cpu),
    ],
)
def test_backward(run, keep, device):
    agree(block(nn.Dropout(0.4)), run, keep=keep, device=device)


@pytest.mark.filterwarnings("ignore:`keep` has no effect.*an enclosing module decides")
def test_nested_and_shared_modules(keep, device):
    shared = block(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))
    agree(nn.Sequential(shared, block(shared), shared), two_backwards, at=["0", "1", ""], keep=keep, device=device)


def test_forward_that_takes_a_gradient(keep, device):
    def body(self, x):
        (force,) = torch.autograd.grad(self.first(x).sin().sum(), x, create_graph=True)
        return self.second(force).sin()

    agree(Custom(body), keep=keep, device=device)


def test_custom_function_that_reads_its_tensors_twice(keep, device):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x, None)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] + ctx.saved_tensors[0])

    agree(Custom(lambda self, x: Square.apply(self.first(x).sin())), two_backwards, keep=keep, device=device)


def test_sparse_gradients_stay_sparse(keep, device):
    model = nn.Sequential(nn.Embedding(9, WIDTH, sparse=True), block())
    agree(model, lambda m: backward(m(torch.tensor([1, 4, 1], device=device))), keep=keep, device=device)


def test_gradcheck(keep):
    model = checkpoint_wrapper(block().double(), keep=keep)
    assert torch.autograd.gradcheck(model, batch(model, WIDTH), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(model, batch(model, WIDTH))


def test_transforms_give_the_usual_numbers(keep, device):
    def run(model):
        x = batch(model, grad=False)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x)

    agree(block(), run, keep=keep, device=device, replays=False)
