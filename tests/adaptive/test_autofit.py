import collections
import copy
import pickle
import random
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.testing import assert_close

import ckptwrap
from benchmarks import yardstick
from tests.planning.models import Net, assert_exact, floor_of, outcome, peak, step_for, wrapped_names

LENGTHS = list(range(32, 257, 28))


@pytest.mark.parametrize("order", [LENGTHS, LENGTHS[::-1], random.Random(0).sample(LENGTHS, len(LENGTHS))])
def test_no_step_passes_the_budget_or_changes_a_bit(device, order):
    plain = Net().to(device)
    budget = int(0.45 * peak(plain, step_for(plain, 256)))
    measured, compared = (ckptwrap.autofit(copy.deepcopy(plain), budget) for _ in range(2))
    for length in order:
        assert peak(measured, step_for(measured, length)) <= budget
        got, wanted = (outcome(model, step_for(model, length)) for model in (compared, plain))
        assert_close(got, wanted, rtol=0, atol=0)


def test_small_batches_replay_nothing_and_large_ones_less_than_the_first():
    plain = Net()
    model = ckptwrap.autofit(copy.deepcopy(plain), 0.5, minimize="flops")

    def replayed(length):
        return yardstick.flops(step_for(model, length)) - yardstick.flops(step_for(plain, length))

    assert replayed(256) > 2 * replayed(256)
    replayed(64)
    assert replayed(64) == 0


def test_a_loss_outside_the_model_is_allowed_for():
    model, tokens = Net(classes=512), torch.randint(512, (2, 128))

    def step():
        return F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    budget = int(0.65 * peak(model, step))
    ckptwrap.autofit(model, budget)
    assert max(peak(model, step) for _ in range(3)) <= budget


def test_batches_that_cannot_fit_run_at_the_floor_with_one_warning():
    model = Net()
    floor = floor_of(model, step_for(model))
    ckptwrap.autofit(model, floor // 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peaks = [peak(model, step_for(model)) for _ in range(3)]
    assert sum("over the budget" in str(warning.message) for warning in caught) == 1
    assert peaks[-1] <= 1.1 * floor


def test_no_grad_passes_through_and_a_forward_without_backward_does_no_harm():
    model, seen = ckptwrap.autofit(Net(), 0.5), []
    model.blocks[0].norm.register_forward_hook(lambda *_: seen.append(ckptwrap.is_checkpointing()))
    step_for(model.eval())()
    with torch.no_grad():
        step_for(model.train())()
    step_for(model)()
    assert seen == [True, False, True]
    assert_exact(model)


def test_it_pickles_and_can_be_removed():
    model = ckptwrap.autofit(Net(), 0.5)
    step_for(model)().backward()
    loaded, plain = pickle.loads(pickle.dumps(model)), Net()
    assert max(peak(loaded, step_for(loaded)) for _ in range(2)) <= 0.5 * peak(plain, step_for(plain))
    assert wrapped_names(ckptwrap.remove_checkpointing(model)) == []


def llama(lora=False, vocab_size=64):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=vocab_size, hidden_size=32, intermediate_size=96, num_hidden_layers=4, num_attention_heads=2
    )
    model = hf.LlamaForCausalLM(config).train()
    adapter = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if lora else model


@pytest.mark.parametrize("options", [{"use_cache": True}, {"output_hidden_states": True, "use_cache": False}])
def test_caches_and_hidden_states(options):
    plain, tokens = llama(), torch.randint(64, (2, 96))
    model = ckptwrap.autofit(llama(), 0.6)
    for _ in range(3):
        results = []
        for each in (model, plain):
            each.zero_grad()
            output = each(input_ids=tokens, labels=tokens, **options)
            output.loss.backward()
            extra = output.hidden_states or [layer.keys for layer in output.past_key_values.layers]
            results.append((extra, [weight.grad for weight in each.parameters()]))
        assert_close(*results, rtol=0, atol=0)
    assert torch.equal(*(each.generate(tokens[:, :4], max_new_tokens=3, do_sample=False) for each in (model, plain)))


@pytest.mark.parametrize(
    "install", [lambda m, step: ckptwrap.autofit(m, 0.5), lambda m, step: ckptwrap.fit(m, step, 0.5)]
)
@pytest.mark.filterwarnings("ignore:step 2 peaked at")
def test_nothing_is_replayed_twice_beside_transformers_own_checkpointing(install):
    model, tokens = llama(), torch.randint(64, (2, 96))

    def step():
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    model.gradient_checkpointing_enable()
    theirs = yardstick.flops(step)
    install(model, step)
    step().backward()
    assert yardstick.flops(step) < theirs


def test_inexact_steps_chunk_the_loss():
    model, tokens = llama(vocab_size=32768), torch.randint(32768, (1, 1024))

    def step():
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    budget = peak(model, step) // 4
    ckptwrap.autofit(model, budget, exact=False)
    assert max(peak(model, step) for _ in range(2)) <= budget


def train(model, folder, resume=None, **options):
    rows = [torch.randint(64, (24 + 8 * (i % 9),), generator=torch.Generator().manual_seed(i)) for i in range(12)]
    arguments = hf.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        logging_steps=1,
        save_steps=3,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    trainer.train(resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("lora", "options"), [(False, {"gradient_checkpointing": True}), (True, {"bf16": True})])
@pytest.mark.filterwarnings("ignore:step .* no plan fits it")
def test_the_trainer_gets_the_same_losses_and_resumes(tmp_path, lora, options):
    model, seen = ckptwrap.autofit(llama(lora), 0.5), []
    norm = next(module for name, module in model.named_modules() if name.endswith("layers.0.input_layernorm"))
    norm.register_forward_hook(lambda *_: seen.append(ckptwrap.is_checkpointing()))
    expected = train(llama(lora), tmp_path / "plain", **options)
    assert train(model, tmp_path / "ours", **options) == expected and len(expected) == 6
    assert sum(seen) > 1
    resumed = ckptwrap.autofit(llama(lora), 0.5)
    assert train(resumed, tmp_path / "again", str(tmp_path / "ours" / "checkpoint-3"), **options) == expected


class TakesAMapping(Net):
    def forward(self, batch):
        return super().forward(batch["tokens"]), self.embed.weight.square().mean()


def test_a_batch_in_a_mapping_and_an_auxiliary_loss_beside_the_logits():
    model = TakesAMapping(classes=512)

    def step(length=128):
        tokens = torch.zeros(2, length, dtype=torch.long)
        logits, auxiliary = model(collections.UserDict(tokens=tokens))
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten()) + auxiliary

    budget = int(0.65 * peak(model, step))
    ckptwrap.autofit(model, budget)
    assert max(peak(model, lambda n=n: step(n)) for n in (16, 16, 128, 128)) <= budget


def test_a_loop_that_bypasses_the_model_gets_one_warning():
    model = ckptwrap.autofit(Net(), "100 MB")
    with pytest.warns(UserWarning, match="module that your loop calls") as caught:
        nn.Sequential(*model.blocks)(torch.randn(2, 8, 32)).sum().backward()
    assert len(caught) == 1


def test_data_parallel_replicas_are_refused():
    replica = ckptwrap.autofit(Net(), "100 MB")._replicate_for_data_parallel()
    with pytest.raises(ckptwrap.CheckpointError, match="DataParallel"):
        replica(torch.zeros(1, 4, dtype=torch.long))


@pytest.mark.parametrize("kind", ["spectral norm", "dropout"])
def test_a_chunked_heads_parametrization_runs_as_often_as_in_the_plain_model(kind):
    plain = Net(depth=2, classes=4096)
    if kind == "dropout":
        torch.nn.utils.parametrize.register_parametrization(plain.head, "weight", torch.nn.Dropout(0.3))
    else:
        torch.nn.utils.parametrizations.spectral_norm(plain.head)
    model = ckptwrap.autofit(copy.deepcopy(plain), "8MiB", exact=False)
    for _ in range(3):
        assert_close(outcome(model, step_for(model)), outcome(plain, step_for(plain)), rtol=1e-4, atol=1e-6)
    assert ckptwrap.status(model).plan.chunked_heads == ("head",)
