"""A wrapped module stays itself."""

import copy
import functools
import inspect
import pickle
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize

from ckptwrap import checkpoint_wrapper, is_checkpointing, remove_checkpointing
from ckptwrap.snapshot.call import Snapshot
from tests.oracle import WIDTH, Log, agree, backward, batch, block, counted, every_keep, frozen, train


def replays(model):
    with counted(Snapshot, "rewind") as calls:
        train(model)
    return len(calls)


def test_its_surface_is_unchanged():
    model = nn.TransformerEncoderLayer(WIDTH, 2, 8)

    def surface():
        return type(model).__name__, repr(model), [*model.state_dict()], inspect.signature(model.forward)

    before = surface()
    assert checkpoint_wrapper(model) is model
    assert isinstance(model, nn.TransformerEncoderLayer) and surface() == before


def test_its_hooks_fire_once():
    model, calls = block(), []
    model.register_forward_pre_hook(lambda *_: calls.append("before"))
    checkpoint_wrapper(model).register_forward_hook(lambda *_: calls.append("after"))
    model.register_full_backward_hook(lambda *_: calls.append("backward"))
    assert (replays(model), calls) == (1, ["before", "after", "backward"])


def test_wrapping_twice_is_wrapping_once_and_removing_undoes_it():
    model = nn.Sequential(block())
    before = dict(vars(model[0])), dict(vars(model[0][0]))
    checkpoint_wrapper(checkpoint_wrapper(model[0]), maintain_forward_counter=True)
    assert replays(model) == 1
    remove_checkpointing(model)
    assert (replays(model), type(model[0]), (vars(model[0]), vars(model[0][0]))) == (0, nn.Sequential, before)


@pytest.mark.parametrize("make", [block, lambda: fx.symbolic_trace(block())], ids=["module", "fx"])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_checkpointed_and_uses_its_own_layers(make, duplicate):
    original = checkpoint_wrapper(make())
    twin = duplicate(original)
    twin._modules = {**twin._modules, "0": nn.Linear(WIDTH, WIDTH)}
    assert replays(twin) == 1
    assert original.get_submodule("0").weight.grad is None and twin.get_submodule("0").weight.grad is not None


def test_an_fx_graph_can_be_edited_after_wrapping():
    model = checkpoint_wrapper(fx.symbolic_trace(block()))
    x = batch(model)
    before, output = model(x), list(model.graph.nodes)[-1]
    with model.graph.inserting_before(output):
        output.args = (model.graph.call_function(torch.neg, output.args),)
    model.recompile()
    assert torch.equal(model(x), -before) and replays(model) == 1


@every_keep
def test_a_data_parallel_replica_uses_its_own_weights(keep, device):
    def run(model):
        replica = model._replicate_for_data_parallel()
        for name, layer in model.named_children():
            replica._modules[name] = part = layer._replicate_for_data_parallel()
            part._parameters = {}
            for key, weight in layer.named_parameters():
                setattr(part, key, weight * 2)
        backward(replica(batch(model)))

    agree(block(), run, keep=keep, device=device)


def test_another_tools_forward_is_kept():
    model = block()
    model.forward = own = functools.partial(nn.Sequential.forward, model)
    assert replays(checkpoint_wrapper(model)) == 1
    assert remove_checkpointing(model).forward is own


def test_parametrizations_come_and_go_around_the_patch():
    model = checkpoint_wrapper(parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)))
    assert replays(copy.deepcopy(model)) == 1
    assert replays(parametrize.remove_parametrizations(model, "weight")) == 1


def test_a_model_pickled_by_the_first_release_loads():
    """Never regenerate the file: it stands for the ones that users have."""
    model = torch.load(Path(__file__).parents[1] / "released/samples/0.1.0/wrapped_model.pt", weights_only=False)
    plain = remove_checkpointing(copy.deepcopy(model))
    x = batch(model)
    for each in (model, plain):
        backward(each(x))
    assert frozen([p.grad for p in model.parameters()]) == frozen([p.grad for p in plain.parameters()])
    assert (replays(model), replays(plain), model[0]._checkpoint_fwd_counter) == (1, 0, 0)


def test_a_transformers_layer_that_checkpoints_around_its_call_gives_way(monkeypatch):
    from transformers.modeling_layers import GradientCheckpointingLayer

    def around(self, x):
        return torch.utils.checkpoint.checkpoint(nn.Module.__call__, self, x, use_reentrant=False)

    class Layer(GradientCheckpointingLayer):
        def forward(self, x):
            runs.append(is_checkpointing())
            return x.sin().sin()

    monkeypatch.setattr(GradientCheckpointingLayer, "__call__", around)
    runs, layer, x = Log(), checkpoint_wrapper(Layer()), torch.ones(3, requires_grad=True)
    layer(x).sum().backward()
    remove_checkpointing(layer)(x).sum().backward()
    assert runs == [True, True, False, False]


@pytest.mark.parametrize("keep", [None, ()])
@pytest.mark.parametrize("how", ["by_type", "by_attribute", "by_class_method"])
def test_a_count_that_is_assigned_through_the_instances_class_is_shared(how, keep):
    def gradients(is_wrapped):
        class WarmingUp(nn.Linear):
            steps = 0

            def by_type(self):
                type(self).steps += 1

            def by_attribute(self):
                self.__class__.steps += 1

            @classmethod
            def by_class_method(cls):
                cls.steps += 1

            def forward(self, x):
                if how == "by_type":
                    self.by_type()
                elif how == "by_attribute":
                    self.by_attribute()
                else:
                    self.by_class_method()
                return (super().forward(x) * WarmingUp.steps / 4).tanh()

        torch.manual_seed(0)
        model = nn.Sequential(*(WarmingUp(4, 4) for _ in range(3)))
        for layer in model[:2] if is_wrapped else ():
            checkpoint_wrapper(layer, keep=keep)
        for _ in range(2):
            model(torch.ones(2, 4)).sum().backward()
        assert WarmingUp.steps == 6
        return [weight.grad for weight in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False), rtol=0, atol=0)


def test_a_class_that_assigns_nothing_on_itself_keeps_its_metaclass():
    assert type(type(checkpoint_wrapper(nn.TransformerEncoderLayer(WIDTH, 2, 8)))) is type
