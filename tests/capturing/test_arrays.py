"""A cache of arrays gives what the capture that they came from gives."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.geometry import grid_boxes
from tests.reference import noise

TEXTS = [{"prompt": f"{n} " + "ab"[n % 2] * 9, "odd": n % 2} for n in range(60)]


@pytest.mark.parametrize(("rows", "tokens"), [("examples", "last"), ("tokens", "all")])
def test_probes_on_arrays_equal_those_on_the_capture(tiny, tmp_path, rows, tokens):
    cache = interp.capture(tiny("qwen2"), TEXTS, tokens=tokens, layers=[1, 4, "final"])
    arrays = {
        k: [cache.read(e.id, k).squeeze(0).numpy() for e in cache.examples] for k in cache.layers
    }
    interp.cache_from_arrays(arrays, TEXTS, rows=rows, out=tmp_path)
    brought = interp.open_cache(tmp_path)
    ours, theirs = (interp.fit_probes(c, "odd", pool="mean") for c in (brought, cache))
    pd.testing.assert_frame_equal(ours.curve, theirs.curve)
    ours.save(tmp_path / "probe")
    assert "odd" in interp.make_report(tmp_path).html
    with pytest.raises(interp.CacheError, match="already"):
        interp.cache_from_arrays(arrays, TEXTS, rows=rows, out=tmp_path)
    again = interp.cache_from_arrays({0: torch.eye(60)}, TEXTS, out=tmp_path, overwrite=True)
    assert again.vectors(0).equal(torch.eye(60))


def test_rows_of_regions_are_analysed_with_their_labels_and_pictures(tiny):
    boxes = grid_boxes(2, 2, box=(0, 0, 96, 96))
    examples = [
        interp.Example(
            n, "Hi", image=noise(96, 96, n), regions=boxes, region_labels={"kind": list("abab")}
        )
        for n in range(6)
    ]
    cache = interp.capture(tiny("llava"), examples, pool="regions", layers=[2])
    brought = interp.cache_from_arrays(
        {2: cache.vectors(2).view(6, 4, -1)}, examples, rows="regions"
    )
    pd.testing.assert_frame_equal(*(interp.similarity_curves(c, "kind") for c in (brought, cache)))
    assert interp.layer_cka(brought, cache).iloc[0, 0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({0: np.ones((3, 4))}, "3 items for 2 examples"),
        ({"last": np.ones((2, 4))}, "layers as its keys"),
        ({0: np.ones((2, 3, 4))}, r"shape \[3, 4\]"),
        ({0: [np.ones(3), np.ones(4)]}, r"'1'.*not \[1, 3\]"),
        ({0: np.full((2, 4), np.nan)}, "not all finite"),
        ({0: np.ones((2, 4), complex)}, "complex"),
        ({0: torch.eye(2).to_sparse()}, "dense array"),
        ({0: ["a", "b"]}, "no array of numbers"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(arrays, message):
    with pytest.raises(interp.InputError, match=message):
        interp.cache_from_arrays(arrays, ["one", "two"])


def test_pandas_is_read_in_the_order_of_its_rows():
    frame = pd.DataFrame(np.arange(9.0).reshape(3, 3), index=[2, 0, 1])
    cache = interp.cache_from_arrays({0: frame, 1: frame.apply(list, axis=1)}, list("abc"))
    assert cache.vectors(0).tolist() == cache.vectors(1).tolist() == frame.to_numpy().tolist()
