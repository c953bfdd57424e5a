"""Options that mean the same in every command that runs a model."""

import json
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import interp
from interp.errors import InputError

if TYPE_CHECKING:
    from interp import Model


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str | None = None
    """A hub name or a folder. By default Qwen/Qwen3.5-4B for images, and
    Qwen/Qwen2.5-0.5B-Instruct for text."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """auto is the checkpoint's bfloat16 where the hardware multiplies it, and else float32."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    device_map: str | None = None
    """Passed to transformers: auto spreads one model over several GPUs."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    processor_options: str | None = None
    """Settings of the image processor as JSON, such as '{"do_image_splitting": false}'."""
    max_image_tokens: int | None = None
    """Shrink larger images to at most this many visual tokens."""
    tower: Literal["vision", "text"] | None = None
    """Which half of CLIP or SigLIP."""
    random_seed: int | None = None
    """Give the architecture random weights from this seed, as a control."""
    trust_remote_code: bool = False
    """Run code that comes with the checkpoint."""

    def open_model(self, default: str, *, for_mazes: bool = False) -> "Model":
        """The model, whose weights load only if they turn out to be needed."""
        import transformers

        from interp.models.loading import Recipe

        transformers.logging.set_verbosity_error()
        try:
            processor_options = dict(json.loads(self.processor_options or "{}"))
        except (ValueError, TypeError):
            raise InputError("--processor-options takes a JSON object, in single quotes.") from None
        recipe = Recipe(
            self.model or default,
            dtype=self.dtype,
            device=self.device,
            device_map=self.device_map,
            processor_options=processor_options,
            revision=self.revision,
            random_seed=self.random_seed,
            trust_remote_code=self.trust_remote_code,
            max_image_tokens=self.max_image_tokens,
            tower=self.tower,
        )
        model = interp.Model(recipe)
        if not for_mazes or processor_options or self.max_image_tokens:
            return model
        maze_options = interp.mazes.processor_options(model.architecture.model_type)
        recipe = replace(model.recipe, processor_options=maze_options)
        return interp.Model(recipe, processor=model.processor)


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    answers: list[str] | None = None
    """Answers for every example, in which '{name}' stands for that column. Where two are compared,
    the right or favoured one comes first."""
    answers_from: str | None = None
    """A column that holds each example's own answers, as a list."""

    def given_answers(self) -> str | list[str] | None:
        if self.answers and self.answers_from:
            raise InputError("Give --answers or --answers-from, not both.")
        return self.answers or self.answers_from

    def answer_columns(self) -> list[str]:
        from interp.inference.choices import labels_in

        return labels_in(self.given_answers() or [])
