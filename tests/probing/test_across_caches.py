"""Joining caches, transfer between them, top examples, and tokens labelled by masks."""

import numpy as np
import pytest
import torch

import interp
from interp.cache.coverage import Covering
from interp.probing import targets
from tests.reference import noise


def words(early, late, seed, name=""):
    rng = np.random.default_rng(seed)
    return [
        interp.Example(
            f"{name}{n}",
            "".join(rng.choice(list(early if n % 2 else late), 8)),
            labels={"early": n % 2},
        )
        for n in range(120)
    ]


@pytest.fixture(scope="module")
def caches(tiny):
    sets = {"same": words("abc", "xyz", 0, "s"), "like": words("abcd", "wxyz", 1, "l")}
    sets["flipped"] = words("xyz", "abc", 2, "f")
    return {
        name: interp.capture(tiny("qwen2"), rows, tokens="all", pool="mean", layers=[1, 2])
        for name, rows in sets.items()
    }


def test_transfer_scores_one_sets_head_on_another(caches):
    transfer = interp.transfer_matrix(caches, "early", layer=2)
    probes = interp.fit_probes(caches["same"], "early", layers=[2], baselines=False)
    x, rows = caches["like"].read_layer(2)
    assert transfer.matrix.loc["same"].tolist() == pytest.approx(
        [probes.curve["score"][0], probes.best.to_sklearn().score(x, rows["early"]), 0], abs=0.02
    )
    assert transfer.figure.axes


def test_concat_holds_the_rows_of_its_parts_and_outlives_them(caches, tiny, tmp_path):
    part = caches["like"].select(["l3", "l1"])
    interp.concat({"a": caches["same"], "b": part}, out=tmp_path)
    joined = interp.open_cache(tmp_path)
    joined.verify()
    x, rows = joined.read_layer(2)
    assert torch.equal(x, torch.cat([caches["same"].vectors(2), part.vectors(2)]))
    assert rows["source"].tolist() == ["a"] * 120 + ["b"] * 2
    assert [r.id for r in interp.concat([part, part]).examples] == ["0/l3", "0/l1", "1/l3", "1/l1"]
    other = interp.capture(tiny("llama"), ["Hi"], tokens="all", pool="mean", layers=[2])
    with pytest.raises(interp.InputError, match="differ in their weights"):
        interp.concat([part, other])


def test_top_examples_are_the_ends_of_a_sorted_projection(caches):
    cache = caches["same"]
    direction = torch.arange(64.0) - 30
    order = (cache.vectors(1) @ direction).argsort(descending=True).tolist()
    top = interp.top_examples(cache, direction, layer=1, top=3)
    assert top.table["id"].tolist() == [f"s{n}" for n in [*order[:3], *order[:-4:-1]]]
    assert top.figure.axes


@pytest.fixture(scope="module")
def discs(tiny):
    """Two masks in each image, and those masks."""
    y, x = np.mgrid[:256, :256]
    masks = [
        [np.hypot(x - 70 - n, y - 80) < 60, np.hypot(x - 190, y - 170 - n) < 50] for n in range(12)
    ]
    examples = [
        interp.Example(
            n, image=noise(256, 256, n), regions=two, region_labels={"thing": ["a", "b"]}
        )
        for n, two in enumerate(masks)
    ]
    return interp.capture(tiny("qwen3_5"), examples, layers=[1]), masks


def test_a_token_takes_the_label_of_the_mask_that_covers_half_of_it(discs):
    cache, masks = discs
    expected = []
    for two in masks:
        for a, b in np.array(two).reshape(2, 8, 32, 8, 32).mean((2, 4)).reshape(2, 64).T:
            label = "a" if a >= 0.5 else "b" if b >= 0.5 else "none" if a + b < 0.1 else None
            expected += [label] if label else []
    assert targets.labelled(cache, "thing", None, Covering("none")).values == expected
    probes = interp.fit_probes(cache, "thing", pool="tokens", background="none")
    assert probes.curve["n_rows"][0] == len(expected) and probes.best.classes == ["a", "b", "none"]
    assert probes.best.score(probes.split.test).loc["row", "accuracy"] > 0.4


def test_joined_images_keep_their_regions_and_previews(discs):
    cache, _ = discs
    joined = interp.concat([cache.select(["0"]), cache.select(["5"])])
    assert torch.equal(joined.regions("5", 1), cache.regions("5", 1))
    assert joined.jpeg("5") == cache.jpeg("5")
    assert interp.top_examples(joined, torch.ones(64), layer=1).figure.axes


def test_a_sentence_in_another_template_is_not_held_out(tiny):
    rng = np.random.default_rng(0)
    rows = [
        {
            "text": "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), 12)),
            "coin": n % 2,
            "source": "web",
        }
        for n in range(150)
    ]
    a, b = (
        interp.capture(
            tiny("qwen2"),
            interp.read_examples(rows, template=template),
            tokens="all",
            pool="mean",
            layers=1,
        )
        for template in ("Review: {text}", "Is {text} a comment?")
    )
    assert interp.transfer_matrix({"a": a, "b": b}, "coin", layer=1).table["n_rows"].eq(30).all()
    table = interp.concat({"a": a, "b": b}).table()
    assert table["group"].value_counts().eq(2).all()
    assert set(table["source"]) == {"a", "b"} and set(table["earlier_source"]) == {"web"}
