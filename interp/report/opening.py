"""What a report says of its models and data."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from interp.cache.naming import data_name
from interp.cache.reading import Cache
from interp.display import counted, joined
from interp.layers import describe
from interp.report.sections import Section
from interp.results.provenance import Data, data_of


@dataclass(frozen=True)
class Opening:
    title: str
    sentences: list[str]


def opening(caches: Sequence[Cache], sections: Sequence[Section], *, may_quote: bool) -> Opening:
    sources = [s for section in sections if section.provenance for s in section.provenance.sources]
    models = [*(cache.model_name for cache in caches), *(s.model for s in sources if s.model)]
    data = [*map(data_of, caches), *(source.data for source in sources if source.data)]
    largest: dict[str, Data] = {}
    for each in sorted(data, key=lambda each: -each["n_examples"]):
        largest.setdefault(joined(each["names"]), each)
    phrases = [each["phrase"] for each in largest.values()]

    sentences = []
    if models:
        n_blocks = {cache.model_name: cache.info["n_layers"] for cache in caches}
        sized = [f"{m} ({n_blocks[m]} blocks)" if m in n_blocks else m for m in models]
        verb = "model is" if len(set(models)) == 1 else "models are"
        sentences.append(f"The {verb} {joined(sized)}.")
    if data:
        sentences.append(f"The data are {joined(phrases)}.")
        if may_quote and (text := next(iter(largest.values()))["first_text"].strip()):
            sentences.append(f"One example reads: “{text}”")
        if len({each["phrase"] for each in data}) > len(phrases):
            sentences.append("Each figure says how many examples it rests on.")
    trained = [model for model in models if not model.endswith("with random weights")]
    short_names = joined(model.rpartition("/")[2] for model in trained or models)
    return Opening(" on ".join(filter(None, [short_names, *phrases[:1]])) or "Report", sentences)


def _data(cache: Cache) -> str:
    n_groups = len({record.group for record in cache.examples})
    labels = [name for r in cache.examples for name in (*r.region_labels, *r.labels)]
    labelled = f", labelled by {joined(labels)}" if labels else ""
    return f"{data_name(cache)} in {counted(n_groups, 'group')}{labelled}"


def facts(cache: Cache) -> dict[str, str]:
    """How it was made."""
    info = cache.info
    settings = cache.settings
    tokens = str(settings["tokens"])
    if settings["pool"]:
        tokens += f", pooled by {settings['pool']}"
    layers = [f"{site} {describe(layers)}" for site, layers in settings["layers"].items()]
    return {
        "Model": cache.model_name,
        "Revision": info["revision"] or "not from the hub",
        "Weights hash": settings["weights"],
        "Computed in": f"{settings['dtype']} on {info['device']}",
        "Examples": _data(cache),
        "Tokens": tokens,
        "Layers": "; ".join(layers),
        "Image processor": json.dumps(settings["preprocessing"]),
        "Libraries": ", ".join(f"{name} {version}" for name, version in info["versions"].items()),
    }
