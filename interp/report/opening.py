"""What a report says of its models and data."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from interp.cache.reading import Cache
from interp.display import joined
from interp.layers import describe
from interp.report.sections import Section


@dataclass(frozen=True)
class Opening:
    title: str
    sentences: list[str]


def opening(caches: Sequence[Cache], sections: Sequence[Section]) -> Opening:
    sources = [s for section in sections if section.provenance for s in section.provenance.sources]
    models = [*(cache.model_name for cache in caches), *(s.model for s in sources if s.model)]
    data = [*(c.data_name for c in caches), *(s.data for s in sources if s.data)]
    sentences = []
    if models:
        n_blocks = {cache.model_name: cache.info["n_layers"] for cache in caches}
        sized = [f"{m} ({n_blocks[m]} blocks)" if m in n_blocks else m for m in models]
        sentences.append(
            f"The {'model is' if len({*models}) == 1 else 'models are'} {joined(sized)}."
        )
    if data:
        described = {cache.data_name: _data(cache) for cache in caches}
        sentences.append(
            f"The data are {'; '.join(dict.fromkeys(described.get(d, d) for d in data))}."
        )
    trained = [model for model in models if not model.endswith("with random weights")]
    short_names = joined(model.rpartition("/")[2] for model in trained or models)
    commonest = [name for name, _ in Counter(data).most_common(1)]
    return Opening(" on ".join(filter(None, [short_names, *commonest])) or "Report", sentences)


def _data(cache: Cache) -> str:
    n_groups = len({record.group for record in cache.examples})
    labels = [name for r in cache.examples for name in (*r.region_labels, *r.labels)]
    labelled = f", labelled by {joined(labels)}" if labels else ""
    return f"{cache.data_name} in {n_groups:,} groups{labelled}"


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
