"""The list of known calls, and the templates that are learnt for them, against torch itself."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ckptwrap import checkpoint_wrapper
from ckptwrap.engine import operators
from ckptwrap.engine.recorded import known
from ckptwrap.engine.recorded.recorder import Recorder
from tests.oracle import WIDTH, Custom, agree, block, counted, every_keep, train

aten = torch.ops.aten


@pytest.mark.parametrize(
    ("func", "effect"),
    [
        (F.linear, known.Effect.OPERATORS),
        (torch.Tensor.lgamma_, known.Effect.OPERATORS),
        (torch.Tensor.unfold, known.Effect.VIEW),
        (F.unfold, known.Effect.OPERATORS),
        (torch.empty_like, known.Effect.ALLOCATES),
        (torch.Tensor.data_ptr, known.Effect.ADDRESS),
        (torch._sobol_engine_draw, known.Effect.UNKNOWN),
        (torch.distributed.all_reduce, known.Effect.UNKNOWN),
        (torch.distributed.gather, known.Effect.UNKNOWN),
        (nn.init.uniform_, known.Effect.OPERATORS),
    ],
)
def test_what_a_call_is_taken_to_do(func, effect):
    assert known.lookup(func).effect is effect


@pytest.mark.parametrize("operator", [aten.index_add.default, aten.scatter_add_.default, aten.cumsum.default])
def test_sums_in_no_fixed_order_are_repeated_on_a_cpu_only(operator):
    facts = operators.facts_of(operator)
    assert [facts.repeats((), {}, torch.device(kind)) for kind in ("cpu", "cuda")] == [True, False]


def test_each_quick_binding_runs_the_operator_that_it_stands_for():
    class Checking(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.setdefault(str(func), (func, [a.clone() if torch.is_tensor(a) else a for a in args], kwargs or {}))
            return func(*args, **(kwargs or {}))

    calls, x = {}, torch.rand(2, 2, 2) + 1
    with Checking():
        y = torch.cat([x + x - x * x / x**2, -x.rsqrt().tanh().sigmoid().relu()]).mean(0).clone()
        F.gelu(y @ F.linear(y, y, y[0]), approximate="tanh").add_(y).mul_(y).relu_().bernoulli_(0.5)
        F.batch_norm(F.layer_norm(F.conv1d(x @ x, x), [1]), None, None, training=True)
    for name, binding in operators.BINDINGS.items():
        func, args, kwargs = calls[name]
        results = []
        for call in (func, binding):
            torch.manual_seed(0)
            results.append(call(*(a.clone() if torch.is_tensor(a) else a for a in args), **kwargs))
        torch.testing.assert_close(*results, rtol=0, atol=0, msg=name)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("keep", [(), ["matmul", "attention"]], ids=["nothing", "kinds"])
def test_a_signature_is_taken_apart_once(keep, autocast):
    layers = block(nn.LayerNorm(WIDTH), nn.Dropout()), nn.TransformerEncoderLayer(WIDTH, 2, 8)
    model = checkpoint_wrapper(nn.Sequential(*layers), keep=keep)
    step = torch.autocast("cpu", enabled=autocast)(train)
    step(model), step(model)
    with counted(Recorder, "_decompose") as calls:
        step(model)
    assert len(calls) == (bool(keep) and autocast and not known.COMPOSITES)


@pytest.mark.parametrize("weights", [False, True])
def test_a_kept_product_that_only_the_calls_inside_attention_return(weights, device):
    def body(self, x):
        with torch.autocast(device.type, torch.bfloat16):
            return self.attention(x, x, x, need_weights=weights)[0].sin()

    agree(Custom(body, attention=nn.MultiheadAttention(WIDTH, 2, 0.2)), keep="matmul", device=device)


@every_keep
def test_calls_that_differ_only_in_what_a_signature_might_miss(keep):
    def body(self, x):
        y, whole = self.first(x), x.detach().long()
        parts = [y * 0.0, y * -0.0, whole * 2, whole * 2.0, y[:, :3].repeat(1, 2), y[:, 3:].repeat(1, 2), y * y, y * x]
        return sum(torch.copysign(y, part).sin() * part for part in parts)

    agree(Custom(body), keep=keep)
