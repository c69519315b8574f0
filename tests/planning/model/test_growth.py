import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptwrap.planning.model import growth

SHAPES = st.tuples(st.tuples(st.integers(1, 8), st.integers(1, 64)))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(SHAPES, min_size=1, max_size=5), SHAPES, st.tuples(*[st.integers(0, 9)] * 3))
def test_every_bound_holds_for_linear_and_quadratic_terms(known, wanted, factors):
    def memory(shapes):
        batch, length = shapes[0]
        return factors[0] + factors[1] * batch * length + factors[2] * batch * length**2

    first, first_weight, second, second_weight = growth.bounds(known, wanted)
    measured = np.array([*map(memory, known)])
    assert (first_weight * measured[first] + second_weight * measured[second] >= memory(wanted) - 1e-6).all()


def test_the_line_between_two_sizes_follows_the_single_bounds():
    bounds = growth.bounds([((10,),), ((50,),)], ((20,),))
    assert [*zip(*bounds)] == [(0, 4, 0, 0), (1, 1, 1, 0), (0, 0.75, 1, 0.25)]
