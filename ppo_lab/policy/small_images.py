"""Images that are too small for SB3's Nature CNN, such as MiniGrid's 7 by 7, are flattened instead."""

from inspect import signature
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from ppo_lab.users_code import is_library_class

# Its three convolutions turn this many pixels into one.
_SMALLEST_SIDE = 36


class SmallImagesFlattened(CombinedExtractor):
    """SB3's extractor for dict observations, which takes the small images among them for vectors."""

    def __init__(
        self, observation_space: spaces.Dict, cnn_output_dim: int = 256, normalized_image: bool = False
    ) -> None:
        parts = [
            (key, spaces.flatten_space(part) if _is_too_small(part, normalized_image) else part)
            for key, part in observation_space.items()
        ]
        super().__init__(spaces.Dict(parts), cnn_output_dim, normalized_image)


def with_extractor_that_fits(kind: Any, space: spaces.Space[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """`policy_kwargs`, with another extractor if the user names none and the policy's own would fail."""
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    are_floats_images = not keywords.get("normalize_images", True)
    if "features_extractor_class" in keywords or not any(_is_too_small(part, are_floats_images) for part in parts):
        return keywords
    own = signature(kind).parameters["features_extractor_class"].default if is_library_class(kind) else None
    if own is NatureCNN and not keywords.get("features_extractor_kwargs"):
        return keywords | {"features_extractor_class": FlattenExtractor}
    if own is CombinedExtractor:
        options = {"normalized_image": are_floats_images} | (keywords.get("features_extractor_kwargs") or {})
        return keywords | {"features_extractor_class": SmallImagesFlattened, "features_extractor_kwargs": options}
    return keywords


def _is_too_small(space: Any, are_floats_images: bool) -> bool:
    return is_image_space(space, False, are_floats_images) and min(space.shape[1:]) < _SMALLEST_SIDE
