import functools
import itertools

from hypothesis import given
from hypothesis import strategies as st

from ckptwrap.measure.trace import Call, Operator, Result, Save
from ckptwrap.planning.model import candidates, costs, footprint, solver
from ckptwrap.planning.model.solver import Option

option = st.builds(Option, st.integers(-20, 60), st.integers(0, 100), st.integers(0, 50), st.integers(1, 3))


@st.composite
def problems(draw):
    stages = draw(st.lists(st.lists(option, min_size=1, max_size=4), min_size=1, max_size=5))
    return [
        [options[0]._replace(span=1), *(o for o in options[1:] if index + o.span <= len(stages))]
        for index, options in enumerate(stages)
    ]


def every_choice(stages):
    if not stages:
        yield []
    for first in stages[0] if stages else ():
        yield from ([first, *rest] for rest in every_choice(stages[first.span :]))


def true_peak(choice):
    return max(sum(o.held_bytes for o in choice[:index]) + own.peak_bytes for index, own in enumerate(choice))


@given(problems(), st.integers(0, 200))
def test_solver_agrees_with_brute_force(stages, budget):
    fitting = [sum(o.cost for o in choice) for choice in every_choice(stages) if true_peak(choice) <= budget]
    chosen = solver.solve(stages, budget)
    assert solver.floor(stages) == min(map(true_peak, every_choice(stages)))
    assert (chosen is None) == (not fitting)
    if chosen is not None:
        options = [stages[index][number] for index, number in chosen]
        assert true_peak(options) == solver.peak_of(options) <= budget
        assert (sum(o.cost for o in options), sum(o.span for o in options)) == (min(fitting), len(stages))


def test_merging_partial_plans_keeps_a_deep_model_feasible_and_near_the_best():
    stages = [[Option(0, 1000, 100), Option(300 + i % 7, 1000, 20), Option(1000, 1000, 0)] for i in range(1000)]
    options = [stages[index][number] for index, number in solver.solve(stages, 200_000)]
    assert true_peak(options) <= 200_000
    assert sum(o.cost for o in options) <= 1.02 * (100 * 1000 - 80 * 199_000 / 300)


@st.composite
def calls(draw):
    call = Call("block", "Block", 0)
    for index in range(draw(st.integers(2, 7))):
        reads = draw(st.lists(st.integers(0, index - 1), max_size=2)) if index else []
        call.operators.append(
            Operator(str(index), "other", index, reads, [index], [], True, draw(st.integers(1, 99)), 0)
        )
        call.results[index] = Result(str(index), draw(st.integers(1, 99)), index, is_keepable=True)
    call.saves = [Save(index, 0) for index in draw(st.sets(st.sampled_from(list(call.results)), min_size=1))]
    return call


@given(calls(), st.floats(0.05, 20))
def test_minimum_cut_agrees_with_brute_force(call, price):
    cost = functools.partial(costs.FLOPS.of_operator, None)

    def total(kept):
        needed, running = footprint.needs(call, frozenset(kept))
        held = sum(call.results[index].nbytes for index in needed & set(kept))
        return sum(cost(call.operators[op]) for op in running) + price * held

    subsets = (s for size in range(len(call.results) + 1) for s in itertools.combinations(call.results, size))
    assert total(candidates._cheapest(call, cost, price)) <= min(map(total, subsets)) + 1e-6
