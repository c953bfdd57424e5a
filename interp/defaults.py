"""Our version, the default models, which are the studies' own, and the default folder."""

from pathlib import Path

VERSION = "0.2.0"
IMAGE_MODEL = "Qwen/Qwen3.5-4B"
TEXT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"
SMALL_MODELS = {
    IMAGE_MODEL: "HuggingFaceTB/SmolVLM-256M-Instruct",
    TEXT_MODEL: "HuggingFaceTB/SmolLM2-135M-Instruct",
}
RUN = Path("runs/cache")


def is_study_model(name: str) -> bool:
    """Whether a hub name or folder is the model that the image study published figures for."""
    return Path(name).name.lower() == Path(IMAGE_MODEL).name.lower()
