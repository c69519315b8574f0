"""A replay sees the module as it was on entry, and what it does to the module is thrown away."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import parametrizations, parametrize, prune

from ckptwrap import checkpoint_wrapper, is_recomputing
from ckptwrap.snapshot import memory
from ckptwrap.snapshot.call import Snapshot
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, counted, every_keep, train


def twice(model):
    backward(model(batch(model)) * model(batch(model) + 2))


def pruned():
    layer = prune.l1_unstructured(nn.Linear(WIDTH, WIDTH), "weight", 0.5)
    layer.weight = layer.weight.detach()  # so that it can be copied
    return layer


LAYERS = {
    "batch_norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative_batch_norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    "instance_norm": lambda: nn.InstanceNorm1d(5, track_running_stats=True),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "hooked_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
    "pruned": pruned,
    "observer": FakeQuantize,
}


@every_keep
@pytest.mark.parametrize("layer", LAYERS)
def test_stateful_layers_move_once_per_forward(layer, keep, device):
    agree(block(LAYERS[layer]()), twice, keep=keep, device=device)


@every_keep
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norms_in_half_precision(dtype, keep, device):
    agree(block(nn.BatchNorm1d(WIDTH), nn.LayerNorm(WIDTH)).to(dtype), keep=keep, device=device)


WRITES = {
    "in_place": lambda self, mean: self.table.add_(mean),
    "through_data": lambda self, mean: self.table.data.add_(mean),
    "new_data": lambda self, mean: setattr(self.table, "data", self.table + mean),
    "assigned": lambda self, mean: setattr(self, "table", self.table + mean),
    "weight": lambda self, mean: self.second.weight.data.mul_(0.5),
}


@every_keep
@pytest.mark.parametrize("rows", [1, 4000], ids=["small", "large"])
@pytest.mark.parametrize("write", WRITES)
def test_tensors_that_forward_updates(write, rows, keep, device):
    def body(self, x):
        hidden = (self.first(x) + self.table[0]).sin()
        WRITES[write](self, hidden.detach().mean(0))
        return self.second(hidden + self.table[0]).sin()

    agree(Custom(body, {"table": torch.randn(rows, WIDTH)}), twice, keep=keep, device=device)


@every_keep
def test_a_large_constant_buffer_is_not_copied_per_call(keep, device):
    model = Custom(lambda self, x: (self.first(x) + self.mask[:5]).sin(), {"mask": torch.randn(4000, WIDTH)})
    train(checkpoint_wrapper(model.to(device), keep=keep))
    with counted(memory, "with_own_storage") as copies:
        train(model)
    assert not copies


@every_keep
def test_tensors_and_lists_stored_on_the_module(keep, device):
    def body(self, x):
        hidden = self.first(x + self.carried).sin()
        self.carried, self.scale = hidden.detach(), self.scale * 0.5
        self.losses.append(hidden.square().mean())
        return self.second(hidden * len(self.losses) * self.scale).sin()

    def run(model):
        model.losses.clear()
        backward(model(batch(model)), model(batch(model)), *model.losses)
        return model.losses, model.carried, model.scale

    agree(Custom(body, carried=0, scale=1.0, losses=[]), run, keep=keep, device=device)


def reverse(model):
    for name in list(model._modules)[::-1]:
        model._modules[name] = model._modules.pop(name)


CHANGES = {
    "eval": (nn.Module.eval, nn.Module.train),
    "attribute": (lambda m: setattr(m[1], "p", 0.1), lambda m: setattr(m[1], "p", 0.5)),
    "submodule": (lambda m: m.__setitem__(2, nn.Tanh()), lambda m: m.__setitem__(2, nn.GELU())),
    "order": (reverse, reverse),
    "hook": (lambda m: m[0].register_forward_hook(lambda *call: call[2] * 2), lambda m: m[0]._forward_hooks.clear()),
    "requires_grad": (lambda m: m[3].requires_grad_(False), lambda m: m[3].requires_grad_(True)),
}


@every_keep
@pytest.mark.parametrize("name", CHANGES)
def test_changes_between_forward_and_backward_do_not_reach_the_replay(name, keep, device):
    change, undo = CHANGES[name]

    def run(model):
        y = model(x := batch(model))
        change(model)
        backward(y)
        state = repr(model), model.training, len(model[0]._forward_hooks)
        undo(model)
        return x.grad, state

    agree(block(nn.Dropout(0.5)), run, keep=keep, device=device)


@every_keep
def test_a_hook_removed_before_backward_is_still_replayed(keep, device):
    def run(model):
        with model[0].register_forward_hook(lambda *call: call[2].sin()):
            y = model(batch(model))
        backward(y)

    agree(block(), run, keep=keep, device=device)


@every_keep
def test_cached_parametrizations(keep, device):
    def run(model):
        with parametrize.cached():
            y = model(model(batch(model)))
        backward(y)

    agree(block(LAYERS["spectral_norm"]()), run, keep=keep, device=device)


@every_keep
def test_lazy_layers(keep, device):
    agree(block(nn.LazyLinear(WIDTH), nn.Dropout(0.5)), keep=keep, device=device)


def test_an_early_stop_leaves_no_temporary_attribute_behind():
    def body(self, x):
        self.first.busy = True
        y = self.first(x).sin()
        del self.first.busy
        return y

    agree(Custom(body), lambda model: (train(model), hasattr(model.first, "busy")))


def test_what_only_the_replay_changes_is_thrown_away():
    def body(self, x):
        if is_recomputing():
            self.flag = self.first.extra = True
            self.first.register_forward_pre_hook(lambda *_: None)
        return self.first(x).sin()

    def run(model):
        return train(model), model.flag, hasattr(model.first, "extra"), len(model.first._forward_pre_hooks)

    agree(Custom(body, flag=False), run)


def test_an_int_that_forward_computes_with_counts_each_forward_once():
    def body(self, x):
        self.calls += 1
        return (self.first(x) / self.calls).sin()

    agree(model := Custom(body, calls=0), twice)
    assert model.calls == 6


@every_keep
@pytest.mark.parametrize("put", [torch.Tensor.copy_, None], ids=["in_place", "swapped"])
def test_a_weight_that_forward_binarises_and_puts_back(put, keep, device):
    def write(weight, values):
        put(weight.data, values) if put else setattr(weight, "data", values)

    def body(self, x):
        real = self.first.weight.detach().clone()
        write(self.first.weight, real.sign())
        y = self.first(x).sin()
        write(self.first.weight, real)
        return y

    agree(Custom(body), keep=keep, device=device, replays=keep is None)


def _next_from_tensor(holder):
    return holder.mine.mul_(0.9) + 0


def _next_from_list(holder):
    holder.mine.append(None)
    return len(holder.mine)


ATTRIBUTES = {
    "tensor": (lambda: torch.ones(WIDTH), _next_from_tensor),
    "list": (list, _next_from_list),
    "generator": (lambda: torch.Generator().manual_seed(1), lambda holder: torch.rand(WIDTH, generator=holder.mine)),
}


@every_keep
@pytest.mark.parametrize("on_input", [False, True], ids=["weight", "input"])
@pytest.mark.parametrize("name", ATTRIBUTES)
def test_mutable_attributes_of_tensors(name, on_input, keep):
    make, advance = ATTRIBUTES[name]

    def run(model):
        x = batch(model)
        holder = x if on_input else model.first.weight
        vars(holder).setdefault("mine", make())
        backward(model(x))
        return x.grad, advance(holder)

    agree(Custom(lambda self, x: (self.first(x) * advance(x if on_input else self.first.weight)).sin()), run, keep=keep)


def test_a_large_tensor_on_a_weight_may_change_before_backward():
    def run(model):
        gradients = vars(model.first.weight).setdefault("main_grad", torch.zeros(2**15))
        y = model(batch(model))
        gradients.add_(1)
        backward(y)

    agree(Custom(lambda self, x: self.first(x).sin()), run)


@pytest.mark.cuda
def test_a_module_that_moves_after_a_call_is_known_to_be_on_its_new_device():
    model = checkpoint_wrapper(block())
    train(model)
    x = batch(model.cuda())
    assert list(Snapshot(nn.Sequential.forward, (model, x), {}, model, False, True).devices) == [x.device]
