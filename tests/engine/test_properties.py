"""Random modules, argument trees, nestings and kept sets against the unwrapped model."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ckptwrap import wrapper
from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.engine.recorded.keep import KINDS
from tests.generated.marks import MARKS, marked, marks_in_backward
from tests.oracle import WIDTH, Custom, agree, batch

pytestmark = pytest.mark.filterwarnings("ignore:`keep` has no effect")  # a random `keep` may name nothing that runs


def write_through_view(self, a, b):
    hidden = self.first(a)
    hidden[:, :2].mul_(3).add_(b[:, 2:4])
    return hidden


OPERATORS = {
    "linear": lambda self, a, b: self.second(a),
    "product": lambda self, a, b: a.sin() * b,
    "in_place": lambda self, a, b: (a + 1).add_(b).relu_(),
    "view": lambda self, a, b: a.t().contiguous().t(),
    "expand": lambda self, a, b: a[:1].expand(5, -1),
    "write_through_view": write_through_view,
    "dropout": lambda self, a, b: F.dropout(a, 0.3),
    "noise": lambda self, a, b: a * torch.empty_like(b).normal_(),
    "batch_norm": lambda self, a, b: self.norm(a),
    "layer_norm": lambda self, a, b: F.layer_norm(a, [WIDTH]),
    "attention": lambda self, a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None])[0, 0],
    "split": lambda self, a, b: torch.cat([a.chunk(2, 1)[1], b.sort().values[:, :3]], 1),
    "detach": lambda self, a, b: a + b.detach().sigmoid(),
}
programs = st.lists(st.tuples(st.sampled_from(list(OPERATORS)), st.integers(0, 9), st.integers(0, 9)), max_size=7)
keeps = st.none() | st.sets(st.sampled_from([*KINDS, "first", "norm", ":sin#0", ":add#0", ":add_#0", ":mul*"]))


def interpret(self, x):
    values = [x, self.first(x).sin()]
    for name, a, b in self.program:
        values.append(OPERATORS[name](self, values[-1 - a % len(values)], values[b % len(values)]))
    return marked(values[-1] + values[len(values) // 2] + values[1], self.mark)


def build(tree, marks=None):
    marks = marks or iter(MARKS)
    if isinstance(tree, tuple):
        return nn.Sequential(*(build(part, marks) for part in tree))
    return Custom(interpret, program=tuple(tree), mark=next(marks), norm=nn.BatchNorm1d(WIDTH))


def agree_and_replay(model, run, at=("",), **options):
    """`run` returns its results and the marks of each backward, which must be those of the wrapped blocks."""
    wrapped = {part.mark for path in at for part in model.get_submodule(path).modules() if isinstance(part, Custom)}

    def checked(either):
        results, replayed = run(either)
        assert replayed and all(marks == (wrapped if either is model else set()) for marks in replayed)
        return results

    agree(model, checked, at=at, **options)


def runner(input_grad, backwards):
    def run(model):
        y = model(x := batch(model, grad=input_grad))
        replayed = [marks_in_backward(y, retain_graph=left > 0) for left in reversed(range(backwards))]
        return (y, x.grad), replayed

    return run


runs = st.builds(runner, st.booleans(), st.integers(1, 2))


@settings(max_examples=50)
@given(programs, keeps, runs)
def test_random_modules(device, program, keep, run):
    agree_and_replay(build(program), run, keep=keep, device=device)


@settings(max_examples=25)
@given(st.recursive(programs, lambda part: st.tuples(part, part), max_leaves=4), runs, st.data())
def test_random_nestings(device, tree, run, data):
    model = build(tree)
    paths = [path for path, part in model.named_modules() if isinstance(part, (Custom, nn.Sequential))]
    at = data.draw(st.lists(st.sampled_from(paths), min_size=1, unique=True))

    def wrap(module, keep):
        wrapper.checkpoint_wrapper(
            module, keep=data.draw(keeps) if isinstance(module, Custom) else data.draw(st.sampled_from([None, ()]))
        )

    agree_and_replay(model, run, at=at, keep=KINDS, wrap=wrap, device=device)


@settings(max_examples=15)
@given(st.lists(programs, min_size=2, max_size=4), st.integers(2, 4), runs)
def test_random_chains(device, parts, length, run):
    def wrap(module, keep):
        wrapper.wrap(module, wrapper.Wrapper(BlockStrategy(chain=length)))

    agree_and_replay(build(tuple(parts)), run, at=[str(i) for i in range(len(parts))], wrap=wrap, device=device)


trees = st.recursive(
    st.sampled_from([0, 1, 2, None, "text", 0.5]),
    lambda part: st.lists(part, max_size=3) | st.tuples(part, part) | st.dictionaries(st.sampled_from("abc"), part),
    max_leaves=8,
)


@settings(max_examples=30)
@given(trees, trees, st.sampled_from([None, (), KINDS]))
def test_random_argument_trees(device, positional, keyword, keep):
    def body(self, *args, **kwargs):
        return tree_map_only(torch.Tensor, lambda x: marked(self.first(x), self.mark), (args, kwargs))

    def run(model):
        tensors = [batch(model), batch(model), batch(model, grad=False)]
        args, tree = tree_map_only(int, tensors.__getitem__, ((0, positional), keyword))
        result = model(*args, tree=tree)
        marks = marks_in_backward(*(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)))
        return (result, [tensor.grad for tensor in tensors]), [marks]

    agree_and_replay(Custom(body, mark=MARKS[0]), run, keep=keep, device=device)
