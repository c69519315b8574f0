"""Builds a whole Hugging Face model from its config, or raises an error that names the part that it cannot run."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ckptwrap.cli import batches
from ckptwrap.dry_run import adapters
from ckptwrap.errors import CheckpointError

# The heads that a step can be made for, as transformers' auto classes name them, in order of preference.
_TASKS = {
    "SpeechSeq2Seq": "SPEECH_SEQ_2_SEQ",
    "ImageTextToText": "IMAGE_TEXT_TO_TEXT",
    "MultimodalLM": "MULTIMODAL_LM",
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "CausalLM": "CAUSAL_LM",
    "ImageClassification": "IMAGE_CLASSIFICATION",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
    "CTC": "CTC",
    "AudioClassification": "AUDIO_CLASSIFICATION",
}
_ONLY_IF_NAMED = ("CTC", "AudioClassification")  # a bare speech encoder has no usual head
_MOST_MISSING_SHARE = 0.02  # of the weights: a pooler or a small head, but no tower


class Pretrained:
    """A Hugging Face name or folder. Only its config is read: memory and cost do not depend on the weights' values."""

    def __init__(self, source: str, trust_remote_code: bool) -> None:
        self.source, self.trust_remote_code = source, trust_remote_code
        self.config = _config_of(source, trust_remote_code)
        self.task, self.class_name = self._head()
        self.quantization = self._quantization()
        self.media: list[str] = []  # describes the images and sound in each sample of the latest batch
        adapters.import_libraries(needs_peft=False, needs_bitsandbytes=self.quantization is not None)
        self._check_that_it_is_whole()

    def _head(self) -> tuple[str, str]:
        """The task and class name to build: the config's if a step can be made for them, or else the usual ones."""
        import transformers

        config, pairs = self.config, list[tuple[str, str]]()
        own_code, named = getattr(config, "auto_map", None) or {}, config.architectures or ()
        for task, key in _TASKS.items():
            mapping = getattr(transformers, f"MODEL_FOR_{key}_MAPPING", {})
            if type(config) in mapping:
                found = mapping[type(config)]
                pairs += [(task, cls.__name__) for cls in (found if isinstance(found, tuple) else (found,))]
            elif f"AutoModelFor{task}" in own_code:
                pairs.append((task, own_code[f"AutoModelFor{task}"].rpartition(".")[2]))
        chosen = [pair for pair in pairs if pair[1] in named] or [
            pair for pair in pairs if pair[0] not in _ONLY_IF_NAMED
        ]
        if not chosen:
            _refuse(f"no step is known for {named[0] if named else f'a {config.model_type!r} model'}")
        return chosen[0]

    def _quantization(self) -> adapters.Quantization | None:
        import transformers

        parts = (getattr(part, "quantization_config", None) for part in (self.config, self.config.get_text_config()))
        if (stored := next(filter(None, parts), None)) is None:
            return None
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        is_bitsandbytes = stored.get("load_in_4bit") or stored.get("load_in_8bit")
        if not is_bitsandbytes or stored.get("llm_int8_has_fp16_weight"):
            method = "bitsandbytes with 16-bit weights" if is_bitsandbytes else stored.get("quant_method")
            raise ValueError(
                f"{self.source} is quantised with {method}, and only bitsandbytes' 4 and 8 bits can be counted. Name "
                "the unquantised model, with --quantize if you like, or pass file.py:function."
            )
        own: Any = transformers.BitsAndBytesConfig.from_dict(stored)
        kind = own.bnb_4bit_quant_type if own.load_in_4bit else "int8"
        return adapters.Quantization(
            kind, own.bnb_4bit_compute_dtype, own.bnb_4bit_use_double_quant, own.llm_int8_skip_modules
        )

    def _check_that_it_is_whole(self) -> None:
        """Refuse to build another class in place of the config's if that would leave out weights."""
        import transformers

        named = (self.config.architectures or [self.class_name])[0]
        if self.class_name in (self.config.architectures or [named]) or not hasattr(transformers, named):
            return
        with torch.device("meta"):
            models = self._model(torch.float32), getattr(transformers, named)(copy.deepcopy(self.config))
        if (share := _count(models[0]) / _count(models[1])) < 1 - _MOST_MISSING_SHARE:
            _refuse(f"no step is known for {named}, and {self.class_name} has only {share:.0%} of its weights")

    def _model(self, dtype: torch.dtype) -> Any:
        import transformers

        auto, config = getattr(transformers, f"AutoModelFor{self.task}"), copy.deepcopy(self.config)
        for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop"):  # a step that drops no layer holds most
            if getattr(config, name, 0):
                setattr(config, name, 0.0)
        with _asking_for_trust(self.source):
            return auto.from_config(config, dtype=dtype, trust_remote_code=self.trust_remote_code).train()

    def build(
        self, dtype: torch.dtype = torch.float32, device: torch.device | None = None, **sizes: Any
    ) -> tuple[nn.Module, Callable[[], Tensor]]:
        """The model with random weights, and a step on a random batch. `sizes` are the fields of `batches.Sizes`."""
        device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        with device:
            model = self._model(dtype)
            maker = batches.BatchMaker(model, self.task, batches.Sizes(**sizes))
            if maker.has_media or self.config.sub_configs or getattr(self.config, "auto_map", None):
                self._check_that_all_of_it_runs(model, maker)
            inputs, self.media = maker.batch(), maker.describe()
        if self.quantization is not None:
            adapters.quantize(model, self.quantization)
        return model, lambda: model(**inputs).loss

    def _check_that_all_of_it_runs(self, model: nn.Module, maker: batches.BatchMaker) -> None:
        """Refuse a model with a part that the batch misses, such as a vision tower: it would be undercounted."""
        ran: set[nn.Module] = set()
        hooks = [part.register_forward_pre_hook(lambda own, _: ran.add(own)) for part in model.modules()]
        try:
            with torch.no_grad():
                if model(**maker.smallest_batch()).loss is None:
                    raise ValueError("it returns no loss")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # each family of models checks its inputs in its own way
            said = " ".join(str(error).split())[:200].rstrip(".")
            cause = said if isinstance(error, CheckpointError) else f"{type(error).__name__}: {said}"
            _refuse(f"no batch is known for {self.class_name} ({cause})")
        finally:
            for hook in hooks:
                hook.remove()
        least = _MOST_MISSING_SHARE * _count(model)
        for name, part in model.named_modules():
            if "expert" in name or not any(part.children()) or not ran.isdisjoint(part.modules()):
                continue  # so few tokens do not reach every expert
            if hasattr(part, "config_class") or _count(part) > least:
                _refuse(f"no input is known for {name!r} ({type(part).__name__}) of {self.class_name}")


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"{cause}. Write a function that returns the model and a step, and pass file.py:function.")


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _config_of(source: str, trust_remote_code: bool) -> Any:
    path = Path(source)
    if not path.exists() and (path.is_absolute() or source.startswith(".")):
        raise FileNotFoundError(f"there is no folder {source}.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json, so it is not a Hugging Face model's folder.")
    try:
        import transformers
    except ImportError:
        raise ImportError("a Hugging Face model needs transformers: pip install 'ckptwrap[transformers]'") from None
    with _asking_for_trust(source):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


@contextlib.contextmanager
def _asking_for_trust(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(f"{source} needs its own code to run. If you trust it, pass --trust-remote-code.") from None
