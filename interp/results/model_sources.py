"""The sources of a result that ran a model itself, with no cache in between."""

from collections.abc import Sequence

from caches import digest
from interp.display import data_phrase
from interp.encoding.prompts import Prompt
from interp.encoding.regions import regions_of
from interp.errors import listed
from interp.models.model import Model
from interp.results.provenance import Data, Source, excerpt
from interp.text import Json


def model_source(model: Model) -> Source:
    weights = model.weights_id()
    is_random = model.recipe.random_seed is not None
    name = f"{model.name} with random weights" if is_random else model.name
    # A snapshot of the hub never changes. A folder of the user's may.
    is_local = model.recipe.revision is None and not is_random and model.reloadable
    is_whole = not (model.adapter or model.recipe.tower)
    path = str(model.folder.resolve()) if is_local and is_whole and model.folder else None
    return Source("model", f"{name} (weights {weights:.8})", weights, path, model=name)


def model_options(model: Model) -> dict[str, Json]:
    """How the model ran."""
    settings = model.settings()
    options: dict[str, Json] = {"dtype": settings["dtype"]}
    if settings["preprocessing"]:
        options["preprocessing"] = digest(settings["preprocessing"])[:8]
    return options


def examples_source(prompts: Sequence[Prompt]) -> Source:
    ids = [prompt.example.id for prompt in prompts]
    fingerprint = digest(*(_content(prompt) for prompt in prompts))
    names = dict.fromkeys(filter(None, (prompt.example.data_name for prompt in prompts)))
    images = {picture.digest for prompt in prompts for picture in prompt.pictures}
    data = Data(
        phrase=data_phrase(len(ids), len(images), names),
        names=list(names),
        n_examples=len(ids),
        first_text=excerpt(_own_text(prompts[0])) if prompts else "",
    )
    return Source("examples", f"{len(ids):,} examples: {listed(ids, 3)}", fingerprint, data=data)


def _own_text(prompt: Prompt) -> str:
    """Of its last turn."""
    example = prompt.example
    if example.token_ids is not None:
        return prompt.text
    return "".join(part["text"] for part in example.turns[-1]["content"] if part["type"] == "text")


def _content(prompt: Prompt) -> str:
    example = prompt.example
    return digest(
        prompt.ids,
        [picture.digest for picture in prompt.pictures],
        None if example.regions is None else regions_of(prompt).digest,
        [example.id, example.group, example.labels, example.region_labels, repr(example.spans)],
    )
