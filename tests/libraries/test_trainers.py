"""`autofit` under real trainers, in either order of set-up: the same losses, within the budget, with less replayed."""

import copy
import functools
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import ckptwrap
from benchmarks import yardstick
from tests.libraries.test_quantised import by_bitsandbytes
from tests.planning.models import Net

STEPS, VOCABULARY = 4, 64
either_order = pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "CI"):  # the last stops trl's usage report
        monkeypatch.setenv(name, "1")
    monkeypatch.setitem(sys.modules, "kernels", None)  # or bitsandbytes tries to download one


class Run:
    def __init__(self):
        self.peaks, self.losses = [], []

    def measure(self, model, work):
        for weight in model.parameters():
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        self.peaks.append(yardstick.peak_of(lambda: self.losses.append(work())))
        self.losses[-1] = (loss := self.losses[-1]).item()
        return loss


def check(train, is_first):
    """`train(run, before, after, checkpointing)` calls those two on the model, around the trainer's set-up."""

    def run(before=lambda _: None, after=lambda _: None, checkpointing=True):
        torch.manual_seed(0)
        return (record := Run()), train(record, before, after, checkpointing)

    plain, theirs = run(checkpointing=False)[0], run()[0]
    budget = (max(plain.peaks) + max(theirs.peaks)) // 2
    prepare = functools.partial(ckptwrap.autofit, budget=budget, minimize="flops")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="ckptwrap")
        ours, model = run(**{"before" if is_first else "after": prepare})
    status = ckptwrap.status(model)
    assert ours.losses == plain.losses and len(set(plain.losses)) > 1
    assert 1.1 * max(theirs.peaks) < ours.peaks[-1] <= max(ours.peaks) <= budget < max(plain.peaks)
    assert (status.steps, status.steps_over_budget) == (len(ours.losses), 0)


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, **sizes))


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, unk_token="w2"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(length, seed):
    rows = torch.randint(2, VOCABULARY, (4 * STEPS, length), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" w{token}" for token in row) for row in rows.tolist()]


def sft(trl, model, settings):
    return trl.SFTTrainer, trl.SFTConfig(**settings, gradient_accumulation_steps=2), {"text": texts(96, 0)}, {}


def qlora(trl, model, settings):
    peft = pytest.importorskip("peft")
    by_bitsandbytes(model, 4)
    adapter = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
    return trl.SFTTrainer, trl.SFTConfig(**settings), {"text": texts(96, 0)}, {"peft_config": adapter}


def dpo(trl, model, settings):
    rows = {"prompt": texts(16, 0), "chosen": texts(48, 1), "rejected": texts(40, 2)}
    return (
        trl.DPOTrainer,
        trl.DPOConfig(**settings),
        rows,
        {"ref_model": ckptwrap.remove_checkpointing(copy.deepcopy(model))},
    )


def grpo(trl, model, settings):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=6, loss_type="bnpo")
    return trl.GRPOTrainer, config, {"prompt": texts(96, 0)}, {"reward_funcs": reward}


@either_order
@pytest.mark.parametrize("method", [sft, qlora, dpo, grpo])
def test_trl(method, is_first, tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    # Its buffer for a chunk of the vocabulary would dwarf so small a model.
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", VOCABULARY, raising=False)

    def train(run, before, after, checkpointing):
        before(model := llama())
        settings = {"output_dir": tmp_path, "max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        settings |= {"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
        cls, config, rows, others = method(trl, model, settings | {"gradient_checkpointing": checkpointing})

        class Measured(cls):
            def training_step(self, *args, **kwargs):
                return run.measure(self.model, functools.partial(super().training_step, *args, **kwargs))

        data = datasets.Dataset.from_dict(rows)
        trainer = Measured(model=model, args=config, train_dataset=data, processing_class=tokenizer(), **others)
        after(trainer.model)
        trainer.train()
        return trainer.model

    check(train, is_first)


def test_dpo_below_the_peak_of_all_blocks(tmp_path, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", VOCABULARY, raising=False)
    rows = {"prompt": texts(16, 0), "chosen": texts(300, 1), "rejected": texts(280, 2)}

    def train(prepare):
        torch.manual_seed(0)
        run, model = Run(), llama()
        settings = {"max_steps": STEPS, "per_device_train_batch_size": 2, "learning_rate": 1e-3, "use_cpu": True}
        settings |= {"bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}

        class Measured(trl.DPOTrainer):
            def training_step(self, *args, **kwargs):
                return run.measure(self.model, functools.partial(super().training_step, *args, **kwargs))

        # Its own pass over the reference is not part of a step that `autofit` plans.
        config = trl.DPOConfig(tmp_path, gradient_checkpointing=True, precompute_ref_log_probs=True, **settings)
        data = datasets.Dataset.from_dict(rows)
        trainer = Measured(model, copy.deepcopy(model), config, train_dataset=data, processing_class=tokenizer())
        prepare(trainer.model)
        trainer.train()
        return run, trainer.model

    theirs, _ = train(lambda _: None)
    budget = int(0.6 * max(theirs.peaks))
    ours, model = train(functools.partial(ckptwrap.autofit, budget=budget, exact=False))
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-4) and len(set(ours.losses)) > 1
    assert max(ours.peaks[1:]) <= budget
    assert all("mlp" in block.tiled for block in ckptwrap.status(model).plan.blocks)


def test_the_dpo_example(tmp_path, monkeypatch, capsys):
    pytest.importorskip("trl")
    from examples import dpo as example

    monkeypatch.delitem(sys.modules, "kernels")  # loading imports it
    llama().save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["dpo", "--model", str(tmp_path)])
    example.main()
    assert "Steps: 3, of which 0 over the budget" in capsys.readouterr().out


@either_order
def test_lightning(is_first):
    lightning = pytest.importorskip("lightning")

    def train(run, before, after, checkpointing):
        class Task(lightning.LightningModule):
            def __init__(self, net):
                super().__init__()
                self.net = net

            def training_step(self, batch, _index):
                return F.cross_entropy(self.net(batch).flatten(0, 1), batch.flatten())

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

            def optimizer_zero_grad(self, _epoch, _index, optimizer):
                optimizer.zero_grad(set_to_none=False)

            def optimizer_step(self, _epoch, _index, optimizer, closure):
                optimizer.step(lambda: run.measure(self, closure))

        net = ckptwrap.apply_checkpointing(Net(classes=256)) if checkpointing else Net(classes=256)
        before(net)
        after(task := Task(net))
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        batches = torch.utils.data.DataLoader(torch.randint(256, (2 * STEPS, 128)), batch_size=2)
        lightning.Trainer(accelerator="cpu", max_epochs=1, **off).fit(task, batches)
        return task

    check(train, is_first)


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    sizes = {"block_out_channels": (8, 16), "norm_num_groups": 4, "cross_attention_dim": 8, "attention_head_dim": 2}
    return pytest.importorskip("diffusers").UNet2DConditionModel(**blocks, **sizes)


def denoising_step(model):
    latents, text = torch.randn(2, 4, 16, 16), torch.randn(2, 5, 8)
    return lambda: (model(latents, torch.tensor([10, 500]), text).sample - latents).square().mean()


@either_order
def test_diffusers_with_its_own_checkpointing_on(is_first):
    def train(run, before, after, checkpointing):
        before(model := unet())
        if checkpointing:
            model.enable_gradient_checkpointing()
        after(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(STEPS):
            step = denoising_step(model)
            run.measure(model, lambda step=step: ((loss := step()).backward(), loss)[1])
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(train, is_first)


@pytest.mark.parametrize("share", [0.7, 1.0])
def test_a_plan_replays_what_it_says_though_diffusers_checkpointing_comes_on_later(share):
    model = unet()
    unwrapped = yardstick.flops(step := denoising_step(model))
    plan = ckptwrap.fit(model, step, share, minimize="flops", progress=False)
    model.enable_gradient_checkpointing()
    assert yardstick.flops(step) - unwrapped == plan.replayed_flops
    assert yardstick.flops(denoising_step(ckptwrap.remove_checkpointing(model))) > unwrapped + plan.replayed_flops
