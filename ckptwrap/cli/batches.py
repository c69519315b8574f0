"""A random batch for a Hugging Face model, with an input of each kind that it takes."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.cli import media

DEFAULT_BATCH_SIZE, DEFAULT_LENGTH = 1, 512
_SHORTEST = 8
_TOKEN_TYPES = {"image": 1, "audio": 3}  # as processors number them; text is 0


class Sizes(NamedTuple):
    """The flags that shape a batch."""

    batch_size: int = DEFAULT_BATCH_SIZE
    length: int | None = None  # tokens of text, or the side of an image that is classified
    image_size: int | None = None
    padded: bool = False


def positions_of(config: Any) -> tuple[int, bool]:
    """How many tokens a model is made for, or 0 if that is unknown, and whether it can run more."""
    config = config.get_text_config() if config.sub_configs else config
    positions = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None) or 0
    if "roberta" in config.model_type:  # RoBERTa's positions start after the padding index
        positions -= 2
    return max(positions, 0), positions <= 0 or bool(getattr(config, "rope_parameters", None))


def default_length(config: Any) -> int:
    """The tokens of text in a sample, if no flag gives them."""
    return min(DEFAULT_LENGTH, positions_of(config)[0] or DEFAULT_LENGTH)


class BatchMaker:
    """Makes the arguments of one model's `forward`, labels included."""

    def __init__(self, model: Any, task: str, sizes: Sizes) -> None:
        self._model, self._config, self._task, self._sizes = model, model.config, task, sizes
        self._parameters = names = inspect.signature(model.forward).parameters
        self._kinds = ["image"] * ("pixel_values" in names and getattr(model.config, "vision_config", True) is not None)
        takes_sound = "input_features" in names or "input_values" in names
        self._kinds += ["audio"] * (takes_sound and getattr(model.config, "audio_config", True) is not None)
        self.has_media = bool(self._kinds) and task != "ImageClassification"
        self._words: dict[str, str] = {}
        name = type(model).__name__
        if sizes.image_size and not ("image" in self._kinds and media.takes_any_image_size(model.config, names)):
            raise ValueError(f"--image-size would have no effect: {name} takes no images of a free size.")
        if sizes.padded and "input_ids" not in names:
            raise ValueError(f"--padded would have no effect: {name} takes no padded text.")
        if sizes.length and task == "AudioClassification":
            raise ValueError(f"--length would have no effect: {name} takes no text.")

    def batch(self) -> dict[str, Any]:
        return self._batch(self._sizes.batch_size, self._sizes.length)

    def smallest_batch(self) -> dict[str, Any]:
        return self._batch(1, None if self._task.endswith("Classification") else _SHORTEST)

    def describe(self) -> list[str]:
        """A phrase for each image or recording that a sample has beside its text."""
        counts = {kind: f", which adds {count:,} tokens" for kind, (_, count) in self._placeholders.items()}
        return [words + counts.get(kind, "") for kind, words in self._words.items()]

    def _medium(self, kind: str, count: int, side: int | None = None) -> dict[str, Tensor]:
        if kind == "image":
            side = side or self._sizes.image_size
            medium = media.images(self._config, self._parameters, count, side, self._model.dtype)
        else:
            medium = media.sound(self._config, self._parameters, count, self._model.dtype)
        self._words[kind] = medium.words
        return medium.inputs

    def _batch(self, size: int, length: int | None) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for kind in self._kinds:
            inputs |= self._medium(kind, size, length if self._task == "ImageClassification" else None)
        if self._task in ("ImageClassification", "AudioClassification"):
            return inputs | {"labels": torch.zeros(size, dtype=torch.long)}
        inputs |= self._text(size, self._length(length))
        if "cross_attention_mask" in self._parameters and "aspect_ratio_mask" in inputs:
            inputs["cross_attention_mask"] = inputs["aspect_ratio_mask"][:, None].repeat(
                1, inputs["input_ids"].shape[1], 1, 1
            )
        return inputs | ({"use_cache": False} if "use_cache" in self._parameters else {})

    def _length(self, asked: int | None) -> int:
        if asked is None:
            return default_length(self._config)
        positions, can_run_more = positions_of(self._config)
        if positions < asked and not can_run_more:
            raise ValueError(f"a length of {asked} is more than the {positions} positions that this model has.")
        return asked

    @functools.cached_property
    def _placeholders(self) -> dict[str, tuple[int, int]]:
        """For images and for sound, the placeholder token in the text and the number of them in one sample."""
        found = {}
        for kind in self._kinds if "input_ids" in self._parameters else ():
            token = getattr(self._config, f"{kind}_token_id", None)
            if token is not None and "cross_attention_mask" not in self._parameters:
                found[kind] = token, self._token_count(kind)
        return found

    def _token_count(self, kind: str) -> int:
        """Count the tokens that one image or recording becomes, by running the model's encoder on it."""
        name = f"get_{kind}_features"
        encode = getattr(self._model.base_model, name, None) or getattr(self._model, name, None)
        if encode is None:  # Whisper's encoder, pooled by two
            return self._config.audio_config.max_source_positions // 2
        with torch.no_grad():
            features = encode(**self._medium(kind, 1), return_dict=True)
        features = next(filter(lambda found: found is not None, (features.pooler_output, features.last_hidden_state)))
        if kind == "image" and hasattr(self._config.vision_config, "pixel_shuffle_ratio"):  # not yet projected
            return features.shape[:-1].numel()
        width = self._model.get_input_embeddings().weight.shape[1]
        return sum(part.numel() for part in _compat.tree_leaves(features)) // width

    def _text(self, size: int, length: int) -> dict[str, Tensor]:
        config = self._config.get_text_config() if self._config.sub_configs else self._config
        if self._config.is_encoder_decoder:
            for name in ("decoder_start_token_id", "pad_token_id"):  # for shifting the labels
                setattr(self._config, name, getattr(self._config, name, None) or 0)
        if "input_ids" not in self._parameters:
            return {"labels": torch.randint(1, config.vocab_size, (size, length))}
        tokens = labels = torch.randint(self._model.get_input_embeddings().weight.shape[0], (size, length))
        inputs = {"input_ids": tokens, "labels": labels}
        if self._kinds:
            inputs = self._with_placeholders(tokens)
        if self._sizes.padded:
            inputs["attention_mask"] = mask = torch.ones_like(inputs["input_ids"])
            mask[-1, -1] = 0
        if self._task == "SequenceClassification":
            config.pad_token_id = getattr(config, "pad_token_id", None) or 0  # decoders look for the last real token
            config.problem_type = None
            inputs["labels"] = torch.zeros(size, dtype=torch.long if config.num_labels > 1 else self._model.dtype)
        return inputs

    def _with_placeholders(self, tokens: Tensor) -> dict[str, Tensor]:
        """Text inputs that start with the placeholders for images and sound, followed by ordinary tokens."""
        special = {value for name, value in vars(self._config).items() if "_token_i" in name and type(value) is int}
        text = torch.full_like(tokens, min({*range(1, len(special) + 2)} - special))
        start = getattr(self._config, "vision_start_token_id", None)
        row, types = (
            ([start], [0]) if start is not None and start < self._config.get_text_config().vocab_size else ([], [])
        )
        for kind, (token, count) in self._placeholders.items():
            row, types = row + [token] * count, types + [_TOKEN_TYPES[kind]] * count

        def before(values: list[int], rest: Tensor) -> Tensor:
            return torch.cat([torch.tensor(values, dtype=torch.long).expand(len(rest), -1), rest], 1)

        labels = text if self._config.is_encoder_decoder else before([-100] * len(row), text)
        marks = {
            name: before(types, torch.zeros_like(text))
            for name in ("mm_token_type_ids", "token_type_ids")
            if name in self._parameters
        }
        return {
            "input_ids": (ids := before(row, text)),
            "labels": labels,
            "attention_mask": torch.ones_like(ids),
        } | marks
