import pytest
import torch

from ckptwrap.planning import budget
from ckptwrap.planning.budget import Limit, parse_budget
from tests.planning.models import Net, fit, peak, step_for

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (6_000, Limit(6_000)),
        (6e9, Limit(6 * 10**9)),
        ("6GiB", Limit(6 * 2**30)),
        ("500 MB", Limit(500 * 10**6)),
        (" 1.5 kib ", Limit(1536)),
        ("6e9", Limit(6 * 10**9)),
        (0.5, Limit(share=0.5)),
        (1.0, Limit(share=1.0)),
        ("auto", Limit()),
    ],
)
def test_budgets_as_people_write_them(given, meant):
    assert parse_budget(given) == meant


@pytest.mark.parametrize(
    "given", [0, -1, 0.0, 1.5, True, None, float("nan"), float("inf"), "", "lots", "6G", "-1GB", "0 MB", [1]]
)
def test_a_nonsensical_budget_is_a_value_error(given):
    with pytest.raises(ValueError, match="budget must be"):
        parse_budget(given)


@pytest.mark.parametrize(
    ("make", "copies"),
    [
        (lambda p: torch.optim.SGD(p, 0.1), 0),
        (lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), 1),
        (torch.optim.AdamW, 2),
        (lambda p: torch.optim.Adam(p, amsgrad=True), 3),
    ],
)
def test_gradients_and_optimizer_state_are_set_aside_until_allocated(make, copies):
    model = Net(depth=1)
    optimizer, weights = make(model.parameters()), sum(weight.nbytes for weight in model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert budget.pending_bytes(model, optimizer) == pytest.approx((1 + copies) * weights, rel=0.001)
    assert not optimizer.state
    step_for(model)().backward()
    optimizer.step()
    assert budget.pending_bytes(model, optimizer) == 0


def test_auto_takes_what_the_container_has_free(tmp_path, monkeypatch):
    model = Net()
    room = peak(model, step_for(model)) // 2
    files = {"max": 10**9, "current": 10**9 - room + 500, "stat": "anon 7\ninactive_file 500"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(budget, "_CGROUP_FILES", [[tmp_path / name for name in files]])
    assert budget.free_bytes(CPU) == room
    fit(model, step_for(model))
    assert peak(model, step_for(model)) <= room


def test_a_budget_beyond_the_device_gets_a_warning():
    model = Net(depth=2)
    with pytest.warns(UserWarning, match="covers the step's peak above parameters"):
        fit(model, step_for(model), "900 TiB")
