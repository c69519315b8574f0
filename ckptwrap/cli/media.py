"""Random images and sound, in the form that a Hugging Face model's processor would give them.

Families of models are told apart by the names of their `forward`'s parameters.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

FREE_IMAGE_SIDE = 1024  # pixels, for a model that takes images of any size
_USUAL_IMAGE_SIDE = 224
_SECONDS, _SAMPLES_PER_SECOND, _FRAMES_PER_SECOND = 30, 16_000, 100
# The most tiles that these models' processors cut an image into by default. Their configs do not give this number.
_TILES = {"idefics2": 5, "idefics3": 17, "smolvlm": 17, "llama4": 17}
_TILES |= {"internvl": 13, "aya_vision": 13, "cohere2_vision": 13}
_POOLED_GRID = 14, 20  # Gemma 4's processor gives an image at most 280 tokens by default


class Medium(NamedTuple):
    """The arguments of `forward` that hold one image or recording for each sample, and a description of them."""

    inputs: dict[str, torch.Tensor]
    words: str


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _vision_config(config: Any) -> Any:
    return _first(config, "vision_config", "encoder") or config


def takes_any_image_size(config: Any, parameters: Collection[str]) -> bool:
    return "image_grid_thw" in parameters or _vision_config(config).model_type == "pixtral"


def images(config: Any, parameters: Collection[str], count: int, side: int | None, dtype: torch.dtype) -> Medium:
    vision = _vision_config(config)
    channels = _first(vision, "num_channels", "in_channels") or 3

    def each(*values: Any) -> torch.Tensor:
        return torch.tensor([values] * count)

    def pixels(*shape: int) -> dict[str, torch.Tensor]:
        return {"pixel_values": torch.randn(shape, dtype=dtype)}

    if takes_any_image_size(config, parameters):
        merged = _first(vision, "spatial_merge_size") or _first(config, "spatial_merge_size") or 1
        grid = merged * math.ceil((side or FREE_IMAGE_SIDE) / (merged * vision.patch_size))
        side = grid * vision.patch_size
        if "image_grid_thw" in parameters:  # the patches of all images, in one list
            width = channels * (_first(vision, "temporal_patch_size") or 1) * vision.patch_size**2
            inputs = pixels(count * grid**2, width) | {"image_grid_thw": each(1, grid, grid)}
        else:
            inputs = pixels(count, channels, side, side) | {"image_sizes": each(side, side)}
        return Medium(inputs, f"an image of {side} x {side}")
    if "image_position_ids" in parameters:
        high, wide = (vision.pooling_kernel_size * size for size in _POOLED_GRID)
        places = torch.cartesian_prod(torch.arange(high), torch.arange(wide)).flip(-1).repeat(count, 1, 1)
        inputs = pixels(count, high * wide, channels * vision.patch_size**2) | {"image_position_ids": places}
        return Medium(inputs, f"an image of {high * vision.patch_size} x {wide * vision.patch_size}")

    high, wide = _pair(side or _first(vision, "image_size") or _USUAL_IMAGE_SIDE)
    tile, tiles = (channels, high, wide), _TILES.get(config.model_type, 1)
    if "aspect_ratio_ids" in parameters:
        tiles = vision.max_num_tiles
        inputs = pixels(count, 1, tiles, *tile)
        inputs |= {
            "aspect_ratio_ids": each(len(vision.supported_aspect_ratios)),
            "aspect_ratio_mask": each([1] * tiles),
        }
    elif grids := _first(config, "image_grid_pinpoints"):
        largest = max(grids, key=math.prod)
        tiles = 1 + math.prod(largest) // (high * wide)
        inputs = pixels(count, tiles, *tile) | {"image_sizes": each(*largest)}
    elif "pixel_attention_mask" in parameters:
        # These models read the pixels to find blank tiles. A dry run knows the values of one repeated pixel only.
        inputs = {"pixel_values": torch.ones((), dtype=dtype).expand(count, tiles, *tile)}
    else:
        inputs = pixels(count * tiles, *tile)
    return Medium(inputs, f"an image {f'in {tiles} tiles ' * (tiles > 1)}of {high} x {wide}")


def sound(config: Any, parameters: Collection[str], count: int, dtype: torch.dtype) -> Medium:
    if "input_features" not in parameters:
        shape: tuple[int, ...] = (_SECONDS * _SAMPLES_PER_SECOND,)
        if config.model_type == "audio-spectrogram-transformer":
            shape = (config.max_length, config.num_mel_bins)
        seconds = _SECONDS if len(shape) == 1 else shape[0] / _FRAMES_PER_SECOND
        return Medium({"input_values": torch.randn(count, *shape, dtype=dtype)}, f"{seconds:g} s of sound")
    audio = _first(config, "audio_config", "encoder_config") or config
    bins = _first(audio, "num_mel_bins", "input_feat_size", "input_feat_per_channel", "feature_projection_input_dim")
    frames = _SECONDS * _FRAMES_PER_SECOND
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):  # Whisper's encoder
        shape = bins, (frames := 2 * audio.max_source_positions)
    else:
        shape = frames, bins or audio.subsampling_conv_channels[0]
    inputs = {"input_features": torch.randn(count, *shape, dtype=dtype)}
    for name, kind in (("feature_attention_mask", torch.long), ("input_features_mask", torch.bool)):
        if name in parameters:
            inputs[name] = torch.ones(count, frames, dtype=kind)
    return Medium(inputs, f"{frames / _FRAMES_PER_SECOND:g} s of sound")
