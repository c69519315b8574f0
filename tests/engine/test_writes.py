"""Writes in place whose meaning depends on more than the call that makes them."""

import pytest
import torch

from tests.oracle import WIDTH, Custom, agree, backward, batch, every_keep

pytestmark = every_keep


@pytest.mark.parametrize("write", [lambda p: p.mul_(0.9), lambda p: p.__setitem__(0, p[1] + p[0])], ids=["all", "row"])
def test_a_write_to_a_weight_whose_data_forward_has_computed(write, keep, device):
    def body(self, x):
        weight = self.second.bias
        weight.data = weight.data * 0.5
        with torch.no_grad():
            write(weight)
        return (self.first(x) + weight).sin()

    agree(Custom(body), keep=keep, device=device)


FILLS = {
    "copy": lambda part, x: part.copy_(x),
    "zero": lambda part, x: part.zero_(),
    "fill": lambda part, x: part.fill_(2),
    "item": lambda part, x: part.__setitem__(slice(None), x),
}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_a_call_that_overwrites_all_of_one_storage_and_a_part_of_another(fill, keep, device):
    def body(self, x):
        results = []
        for copies in (1, 2):
            padded = self.first(x).repeat(copies, 1)
            fill(padded[: len(x)], x * 2)
            results.append(padded.sin())
        return torch.cat(results)

    agree(Custom(body), keep=keep, device=device)


STALE = {
    "in_place": lambda weight: weight.mul_(0.5),
    "through_data": lambda weight: weight.data.mul_(0.5),
    "new_data": lambda weight: setattr(weight, "data", weight.data * 0.5),
}


@pytest.mark.parametrize("write", STALE.values(), ids=STALE)
def test_autocast_goes_on_using_its_cast_of_a_weight_that_forward_has_changed(write, keep, device):
    def body(self, x):
        hidden = self.first(x).sin()
        with torch.no_grad():
            write(self.first.weight)
        return self.first(hidden.float()).sin()

    def run(model):
        with torch.autocast(device.type):
            y = model(x := batch(model))
        backward(y)
        return y, x.grad

    agree(Custom(body), run, keep=keep, device=device)


def under_vmap(self, x):
    return torch.vmap(lambda row: self.second(row).tanh() * torch.rand(WIDTH, device=x.device), randomness="different")(
        x
    )


def written_under_vmap(self, x):
    earlier = (x * 3).cos()
    return torch.vmap(lambda row: row.mul_(2) + 1)(x) * earlier + (x + 1).sin()


TRANSFORMS = {
    "vmap": under_vmap,
    "written": written_under_vmap,
    "jvp": lambda self, x: sum(torch.func.jvp(lambda y: self.second(y).tanh(), (x,), (torch.ones_like(x),))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_inside_forward(transform, keep, device):
    agree(Custom(lambda self, x: (transform(self, self.first(x) + 1) * 2).sin()), keep=keep, device=device)
