import sys
import types
import warnings

import psutil
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import ckptwrap
from benchmarks import yardstick
from ckptwrap.devices import cgroups
from ckptwrap.planning import budget, updates
from ckptwrap.planning.budget import Limit, parse_budget
from tests.planning.models import Net, fit, peak, step_for

CPU, MIB, GIB = torch.device("cpu"), 2**20, 2**30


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


@pytest.fixture
def set_free(monkeypatch):
    def set_free(nbytes):
        memory = psutil.virtual_memory()._replace(available=nbytes)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)

    return set_free


def mlp(dtype=torch.float32):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU()) for _ in range(6))).to(dtype)
    return model, lambda: model(torch.ones(8, 256, dtype=dtype)).square().mean()


def bytes_of(tensors):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if torch.is_tensor(tensor)}.values())


def state_bytes(optimizer):
    return bytes_of(value for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1),
        lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, foreach=True),
        torch.optim.AdamW,
        lambda p: torch.optim.AdamW(p, foreach=True),
        lambda p: torch.optim.AdamW(p, fused=True),
        lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1, foreach=True),
        lambda p: torch.optim.RMSprop(p, foreach=True),
    ],
)
def test_an_optimizers_state_and_temporaries_are_foreseen(make):
    model, step = mlp()
    optimizer, steps = make(model.parameters()), []
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with register_optimizer_step_pre_hook(lambda *_: steps.append(1)):
        foreseen = updates.optimizer_bytes(optimizer)
    assert not optimizer.state and not steps
    step().backward()
    optimizer.step()
    assert foreseen.state == pytest.approx(state_bytes(optimizer), rel=0.001)
    real = yardstick.peak_of(optimizer.step)
    assert real - 2**10 <= foreseen.update <= 1.5 * real + 2**10  # a loop's are the most if large weights are adjacent
    assert updates.optimizer_bytes(optimizer) == (0, foreseen.update)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["AdamW32bit", "AdamW8bit", "Lion8bit", "AdEMAMix8bit"])
def test_the_state_of_bitsandbytes_optimizers_is_foreseen(name, dtype, monkeypatch):
    monkeypatch.setitem(sys.modules, "kernels", None)  # or the import tries to download a kernel
    bnb = pytest.importorskip("bitsandbytes")
    model, step = mlp(dtype)
    manager = bnb.optim.GlobalOptimManager.get_instance()
    for table, empty in (("module_weight_config_triple", []), ("pid2config", {}), ("index2config", {})):
        monkeypatch.setattr(manager, table, empty)
    optimizer = getattr(bnb.optim, name)(model.parameters())
    manager.register_module_override(model[0][0], "weight", {"optim_bits": 32})  # as the Trainer does for embeddings
    foreseen = updates.optimizer_bytes(optimizer).state
    step().backward()
    optimizer.step()
    assert foreseen == pytest.approx(state_bytes(optimizer), rel=0.005)


def auto_budget(way, model, step, **options):
    if way == "fit":
        return fit(model, step, **options).budget_bytes
    ckptwrap.autofit(model, **options)
    step().backward()
    return ckptwrap.status(model).budget_bytes


either_way = pytest.mark.parametrize("way", ["fit", "autofit"])


@either_way
def test_auto_sets_aside_adam_unless_another_optimizer_is_named(way, set_free):
    set_free(64 * MIB)
    ways = {"none": lambda _: None, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}
    ways["foreach"] = lambda weights: torch.optim.Adam(weights, foreach=True)
    found = {}
    for name, make in ways.items():
        model, step = mlp()
        found[name] = auto_budget(way, model, step, optimizer=make(model.parameters()))
    weights = bytes_of(model.parameters())
    assert found["sgd"] == pytest.approx(0.9 * (64 * MIB - weights), rel=1e-4)
    assert found["none"] == pytest.approx(found["adam"], rel=1e-4)
    assert found["foreach"] == pytest.approx(0.9 * (64 * MIB - 3 * weights) - weights, rel=1e-4)


@either_way
def test_an_update_that_cannot_fit_gets_a_warning(way, set_free):
    model, step = mlp()
    set_free(int(3.8 * bytes_of(model.parameters())))
    with pytest.warns(UserWarning, match="update of AdamW takes 1.5 MiB.*fused=True"):
        auto_budget(way, model, step, optimizer=torch.optim.AdamW(model.parameters(), foreach=True))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "an update")
        model, step = mlp()
        auto_budget(way, model, step, optimizer=torch.optim.AdamW(model.parameters(), fused=True))


@pytest.mark.filterwarnings("ignore:an update")
def test_a_refusal_says_that_adam_was_assumed(set_free):
    model, step = mlp()
    set_free(int(2.5 * bytes_of(model.parameters())))
    with pytest.raises(ckptwrap.BudgetError, match="Name another with optimizer="):
        fit(model, step)
    assert fit(model, step, optimizer=torch.optim.SGD(model.parameters())).budget_bytes


def test_auto_allows_for_the_other_ranks_and_for_buckets_to_come(set_free, monkeypatch):
    set_free(64 * MIB)
    model, step = mlp()
    weights = bytes_of(model.parameters())
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    plan = fit(model, step, optimizer=torch.optim.SGD(model.parameters()))
    assert plan.budget_bytes == pytest.approx(0.9 * (32 * MIB - 2 * weights), rel=1e-4)
    assert budget.collective_bytes(model, torch.device("cuda")) == weights + budget.COMMUNICATOR_BYTES


@pytest.mark.parametrize(("share", "free"), [(1.0, 11 * GIB), (0.25, 2 * GIB), (0.9, 11 * GIB), (1e9, 11 * GIB)])
def test_a_gpus_free_memory_is_within_the_share_of_the_process(share, free, monkeypatch):
    answers = {
        (torch.cuda, "mem_get_info"): (10 * GIB, 16 * GIB),
        (torch.cuda, "get_device_properties"): types.SimpleNamespace(total_memory=16 * GIB),
        (torch.cuda, "get_per_process_memory_fraction"): share,
        (torch.accelerator, "memory_reserved"): 3 * GIB,
        (torch.accelerator, "memory_allocated"): 2 * GIB,
    }
    for (module, name), answer in answers.items():
        monkeypatch.setattr(module, name, lambda _, answer=answer: answer)
    assert budget.free_bytes(torch.device("cuda", 0)) == free


V1, V2 = ("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current")


@pytest.mark.parametrize(
    ("memberships", "limited", "files"),
    [
        ("0::/", "", V2),
        ("0::/docker/abc", "", V2),
        ("0::/../elsewhere", "", V2),
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7", V2),
        ("0::/slurm/job_7/step_0/task_0", "slurm/job_7/step_0/task_0", V2),
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/uid_1/job_7/step_0\n0::/user", "memory/slurm/uid_1/job_7", V1),
    ],
)
def test_auto_takes_what_the_tightest_cgroup_has_free(memberships, limited, files, tmp_path, monkeypatch):
    def write(folder, limit, usage):
        (group := tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in zip((*files, "memory.stat"), (limit, usage, "anon 7\ninactive_file 500")):
            (group / name).write_text(f"{text}\n")

    (tmp_path / "own").write_text(f"{memberships}\n")
    monkeypatch.setattr(cgroups, "MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    model = Net()
    room = peak(model, step_for(model)) // 2
    for folder in ("slurm", "slurm/job_7/step_0", "memory/slurm"):
        write(folder, "max" if files == V2 else 2**63 - 4096, 0)
    write("slurm/job_8", 1, 0)
    write(limited, 10**9, 10**9 - room + 500)
    assert budget.free_bytes(CPU) == room
    fit(model, step_for(model), optimizer=torch.optim.SGD(model.parameters()))
    assert peak(model, step_for(model)) <= room


def test_a_budget_beyond_the_device_gets_a_warning():
    model = Net(depth=2)
    with pytest.warns(UserWarning, match="covers the step's peak above parameters"):
        fit(model, step_for(model), "900 TiB")
