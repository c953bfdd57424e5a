"""Our version, the default models, which are the studies' own, and the default folder."""

from pathlib import Path
from typing import NamedTuple

VERSION = "0.2.0"
IMAGE_MODEL = "Qwen/Qwen3.5-4B"
TEXT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
SMALL_MODELS = {
    IMAGE_MODEL: "HuggingFaceTB/SmolVLM-256M-Instruct",
    TEXT_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct",
}
RUN = Path("runs/cache")
_SHAPES = {IMAGE_MODEL: ("qwen3_5", 32, 2560), TEXT_MODEL: ("qwen2", 24, 896)}


class ModelFacts(NamedTuple):
    name: str
    shape: tuple[str, int, int]
    """Its type, its number of blocks and its width."""
    is_random: bool


def is_study_model(study_model: str, model: ModelFacts) -> bool:
    """Whether a study's published figures belong beside it. A local copy may have any name."""
    has_its_name = Path(model.name).name.lower() == Path(study_model).name.lower()
    return (has_its_name or model.shape == _SHAPES[study_model]) and not model.is_random
