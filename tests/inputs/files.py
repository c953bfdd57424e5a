"""Small input files, and plain views of what was read from them."""

import io
import json

import interp


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def read(folder, name, content, **options):
    return interp.read_examples(write(folder, name, content), **options)


def one(row, **options):
    (example,) = interp.read_examples([row], **options)
    return example


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def shown(example):
    """Each turn's role, then its texts and the file names of its images."""
    return [
        (turn["role"], *(p["text"] if "text" in p else p["image"].name for p in turn["content"]))
        for turn in example.turns
    ]


def prompts(examples):
    return [example.prompt for example in examples]
