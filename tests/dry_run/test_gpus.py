"""Memory is counted as a GPU's kernels hold it."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckptwrap
from benchmarks import dry_runs, yardstick
from ckptwrap.devices import cards
from ckptwrap.dry_run.options import Machine
from tests.dry_run.test_estimate import estimate, llama
from tests.oracle import Log
from tests.planning.models import Net, assert_exact, peak, step_for

pytestmark = pytest.mark.usefixtures("dry_kernels")


@pytest.mark.parametrize("sizes", [(2048, 1, 12288, 96), (512, 2, 512, 8)])
def test_a_layer_holds_what_korthikanti_et_al_count(sizes):
    assert dry_runs.over_the_formula(*sizes) == pytest.approx(1, rel=0.002)


class Calling(nn.Module):
    def __init__(self, function, dtype):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(64, dtype=dtype))

    def forward(self, x):
        return self.function(x * self.weight)


def operators_of(function, gpu="H100", dtype=torch.bfloat16):
    def build():
        model, x = Calling(function, dtype), torch.ones(1, 4, 256, 64, dtype=dtype)
        return model, lambda: model(x).sum()

    (block,) = estimate(build, gpu=gpu).profile.blocks
    return {operator.name.partition(":")[2].partition("#")[0]: operator for operator in block.operators}


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def grouped(x, **options):
    return F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True, **options)


def masked(function, mask=lambda x: torch.ones(256, 256) > 0):
    return lambda x: function(x, attn_mask=mask(x))


def wide(width, function=attend, **options):
    return lambda x: function(F.pad(x, (0, width - 64)), **options)


@pytest.mark.parametrize(
    ("function", "gpu", "dtype", "kernel"),
    [
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "A100-80GB", torch.half, "flash_attention"),
        (grouped, "RTX5090", torch.half, "flash_attention"),
        (grouped, "H100", torch.half, "cudnn_attention"),
        (masked(grouped), "H100", torch.half, "cudnn_attention"),
        (masked(grouped), "A100-80GB", torch.half, "_safe_softmax"),
        (masked(attend, lambda x: x[0, 0] @ x[0, 0].T), "H100", torch.half, "efficient_attention"),
        (masked(attend, lambda x: torch.ones(4, 256, 256) > 0), "H100", torch.half, "efficient_attention"),
        (masked(attend, lambda x: torch.ones(256, 256).T > 0), "H100", torch.half, "_safe_softmax"),
        (wide(256), "H100", torch.half, "cudnn_attention"),
        (wide(256), "B200", torch.half, "flash_attention"),
        (wide(256), "RTX4090", torch.half, "flash_attention"),
        (wide(256, dropout_p=0.1), "RTX4090", torch.half, "efficient_attention"),
        (wide(224), "RTX3090", torch.half, "efficient_attention"),
        (wide(224, grouped), "RTX5090", torch.half, "_safe_softmax"),
        (wide(224, grouped), "A100-80GB", torch.half, "flash_attention"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "H100", torch.float, "efficient_attention"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), "T4", torch.half, "efficient_attention"),
        (
            lambda x: F.scaled_dot_product_attention(x, x, x, x[0, 0, :, :1].T > 0),
            "L4",
            torch.half,
            "efficient_attention",
        ),
        (grouped, "H100", torch.float, "_safe_softmax"),
        (grouped, "T4", torch.half, "_safe_softmax"),
        (lambda x: F.rms_norm(x, [64]), "H100", torch.half, "_norm"),
    ],
)
def test_kernels_are_those_that_the_card_would_run(function, gpu, dtype, kernel):
    assert [name for name in operators_of(function, gpu, dtype) if name.endswith(kernel)]


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_autocast_follows_cudas_lists(device_type):
    seen = Log()

    def function(x):
        with torch.autocast(device_type, torch.bfloat16):
            y = x @ x.mT
            results = y, y.softmax(-1), F.layer_norm(y, [256]), y**2, y.sum(), F.gelu(y), torch.einsum("...j->...", x)
        seen.append(tuple(result.dtype.itemsize for result in results))
        return y

    operators_of(function, dtype=torch.float32)
    assert set(seen) == {(2, 4, 4, 4, 4, 2, 2)}


def test_code_that_names_cuda_runs():
    def build():
        with torch.device("cuda"):
            model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8).cuda(), nn.Linear(8, 8, device="cuda:0"))
        x = torch.ones(128, 8).to("cuda") + torch.ones(8, device=torch.device("cuda")).cuda()
        return model.to("cuda"), lambda: model(x).sum()

    assert estimate(build, gpu="T4").weights_bytes == 3 * 72 * 4


def test_a_block_may_name_cuda_and_cast_as_its_autocast_says():
    seen = Log()

    class InFloat(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x + 1

        backward = staticmethod(lambda ctx, gradient: gradient)

    def function(x):
        with torch.autocast("cuda"):
            return InFloat.apply(x * torch.ones(64, device="cuda", dtype=x.dtype).cuda()).exp()

    assert "exp" in operators_of(function) and set(seen) == {torch.float32}


@pytest.mark.skipif(torch.cuda.is_available(), reason="it has one")
def test_a_call_that_needs_a_real_gpu_is_named():
    with pytest.raises(ckptwrap.CheckpointError, match=r"test_gpus.py:\d+ needs a real GPU"):
        operators_of(lambda x: x * torch.cuda.current_device())


def test_a_faster_card_is_predicted_faster_and_the_answer_says_how_far_to_trust_it():
    build = llama(4096, torch.bfloat16, hidden_size=4096, intermediate_size=16384)
    slow, fast = (estimate(build, gpu=name) for name in ("A100-80GB", "H100"))
    assert 2 < slow.alternatives[0].predicted_seconds / fast.alternatives[0].predicted_seconds < 3.2
    weights = 4 * (4 * 4096**2 + 3 * 4096 * 16384)
    assert 1 < slow.alternatives[0].predicted_seconds / (6 * weights * 4096 / 312e12) < 2
    assert "predicted" in str(fast) and "simulated card" in str(fast)


def test_an_update_that_only_a_fused_optimizer_has_room_for_does_not_fit():
    model, step = (build := llama(16, hidden_size=1024))()
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)  # the default on a GPU
    step().backward()
    optimizer.step()
    needed = 4 * sum(weight.nbytes for weight in model.parameters()) + yardstick.peak_of(optimizer.step)
    result = estimate(build, gpu=f"{needed}B")
    assert not result.fits and {"optimizer": "adamw_fused"} in result.remedies and "fused=True" in str(result)
    assert estimate(build, gpu=f"{needed}B", optimizer="adamw_fused").fits
    assert estimate(build, gpu=f"{int(1.2 * needed)}B").fits


def test_shards_under_autocast_are_in_fp32_as_accelerate_makes_them():
    half, full = (
        estimate(llama(dtype=dtype), gpu="H100", shards=4, autocast=True) for dtype in (torch.bfloat16, torch.float32)
    )
    assert half.optimizer_bytes == full.optimizer_bytes
    pure = estimate(llama(dtype=torch.bfloat16), gpu="H100", shards=4)
    assert 2 * pure.optimizer_bytes == full.optimizer_bytes and "makes them fp32" in str(pure)


def test_8bit_adam_allows_for_the_state_that_trainer_gives_embeddings():
    small, full = (
        estimate(llama(vocab_size=32768), gpu="H100", optimizer=name) for name in ("adamw8bit", "adamw_fused")
    )
    assert small.reserve_bytes - full.reserve_bytes == pytest.approx(6 * 32768 * 64, rel=0.1)


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("h100", "H100"),
        ("H100 80GB", "H100"),
        ("a100 80 gb", "A100-80GB"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("rtx-4090", "RTX4090"),
        ("A6000", "RTXA6000"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100"),
        ("NVIDIA H100 NVL", "H100-NVL"),
        ("H200 141GB", "H200"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100 80GB PCIe", "A100-80GB"),
        ("A100 SXM 80GB", "A100-80GB"),
        ("Tesla V100-SXM2-32GB", "V100-32GB"),
        ("Tesla V100S-PCIE-32GB", "V100S"),
        ("NVIDIA RTX 6000 Ada Generation", "RTX6000-Ada"),
    ],
)
def test_names_are_forgiving(written, name):
    assert cards.named(written).name == name


@pytest.mark.parametrize(
    "name", ["NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "H100 94GB"]
)
def test_a_card_with_other_memory_is_not_taken_for_its_namesake(name):
    with pytest.raises(ValueError, match="no GPU is called"):
        cards.named(name)


@pytest.mark.parametrize(("size", "card"), [("24GB", "RTX4090"), ("80 gb", "A100-80GB"), ("141GB", "H200")])
def test_a_size_in_gb_is_a_card_that_is_sold_so(size, card):
    assert 0.99 < Machine.named(size).memory_bytes / Machine.named(card).memory_bytes <= 1


def test_a_size_names_the_cards_that_have_less():
    assert "A10, A10G, L4" in str(estimate(llama(), gpu="24GB"))
    assert "have less" not in str(estimate(llama(), gpu="RTX4090"))


def test_this_machines_gpu_counts_with_the_share_that_the_process_may_use(monkeypatch):
    card = types.SimpleNamespace(name="Tesla T4", total_memory=2**34, major=7, minor=5)
    answers = {"is_available": True, "current_device": 0, "get_device_properties": card}
    for name, value in (answers | {"get_per_process_memory_fraction": 0.25}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    device = Machine.named(None)
    assert 0.95 * 2**32 < device.memory_bytes - device.context_bytes < 2**32


def test_without_expandable_segments_more_is_left_to_fragments(monkeypatch):
    def activations_per_byte_left(setting):
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{setting}")
        result = estimate(llama(), gpu="16GiB")
        assert result.plan.expandable_segments == setting
        return result.plan.budget_bytes / (15 * 2**30)

    assert activations_per_byte_left(False) < 0.74 < activations_per_byte_left(True) < 1 / 1.05


def test_a_plan_keeps_attention_whichever_fused_kernel_it_names():
    def flops(keep):
        return yardstick.flops(step_for(ckptwrap.apply_checkpointing(model, keep=keep)))

    model = Net()
    assert flops([":_scaled_dot_product_flash_attention#0.0"]) == flops("attention") < flops(())
    assert_exact(model)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_peaks_are_those_of_this_machines_gpu(dtype):
    result = estimate(build := llama(4096, dtype, hidden_size=256, intermediate_size=2048), 0.5)
    with torch.device("cuda"):
        model, step = build()
    assert result.profile.unwrapped_peak_bytes == pytest.approx(min(peak(model, step) for _ in range(2)), rel=0.05)
    assert result.activations_bytes == pytest.approx(peak(result.plan.apply(model), step), rel=0.05)


def test_uninitialised_tensors_count_in_every_row_and_are_not_read():
    sizes = Log()

    def function(x):
        held = torch.empty(2**28, dtype=torch.uint8), torch.empty(1000, dtype=torch.long)
        sizes.append(int(held[1].abs().sum()))
        return x.sin()

    def build():
        model, x = Calling(function, torch.float32), torch.ones(64)
        return model, lambda: model(x).sum()

    result = estimate(build, gpu="H100")
    assert [way.activations_bytes // 2**28 for way in result.alternatives] == [1, 1, 1] and set(sizes) == {0}
