"""Prompts read from files, and questions written to them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from PIL import Image

from interp.errors import InputError, listed
from interp.mazes.behaviour.questions import Question
from interp.mazes.prompts import PROMPTS
from interp.text import read_text


def read_prompts(files: Sequence[str | os.PathLike[str]]) -> dict[str, str]:
    """The built-in prompts by name, with each file in place of the one that it is named after."""
    prompts = dict(PROMPTS)
    for path in map(Path, files):
        name = path.stem.lower()
        if name not in PROMPTS:
            raise InputError(
                f"Name {path.name} after the prompt that it replaces: {listed(PROMPTS, 20)}."
            )
        text = read_text(path).strip()
        needed = _placeholders(PROMPTS[name])
        if not text or needed - _placeholders(text):
            raise InputError(f"{path.name} needs text, with the placeholders {listed(needed)}.")
        prompts[name] = text
    return prompts


def _placeholders(text: str) -> set[str]:
    return {f"${name}" for name in Template(text).get_identifiers()}


def export_questions(questions: Sequence[Question], prompts: Mapping[str, str], out: Path) -> None:
    """Write questions.jsonl and its images, so that replies can be made elsewhere."""
    (out / "images").mkdir(parents=True, exist_ok=True)
    json_lines = []
    for question in questions:
        example = question.example(prompts)
        image_path = None
        if isinstance(example.image, Image.Image):
            image_path = f"images/{question.maze.name}-{question.view}.png"
            example.image.save(out / image_path)
        fields = {
            "id": example.id,
            "system": example.system,
            "prompt": example.prompt,
            "image": image_path,
        }
        json_lines.append(json.dumps(fields) + "\n")
    (out / "questions.jsonl").write_text("".join(json_lines))
