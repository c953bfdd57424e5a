"""What a result says of edits, of pairs that are left out, and of regions that move."""

import pytest

import interp
from tests.reference import MANY, noise


def test_edits_are_compared_on_the_same_examples_and_scores_say_that_they_are_edited(tiny):
    model = tiny("qwen2")
    edit = interp.edits.ablate(layer=1, heads=[0, 1, 2])
    nothing = interp.edits.add(0.0, layer=1)
    result = interp.compare_edits(model, MANY[:12], {"heads": edit, "nothing": nothing}, ["a", "b"])
    table = result.table.set_index("variant")
    before, after = (
        interp.answer_logprobs(model, MANY[:12], ["a", "b"], edits=edits)["logprob"]
        .to_numpy()
        .reshape(-1, 2)
        for edits in (None, edit)
    )
    assert table.loc["heads", "accuracy"] == pytest.approx((after[:, 0] > after[:, 1]).mean())
    assert table.loc["heads", "effect"] == pytest.approx((after - before)[:, 0].mean(), abs=1e-5)
    assert abs(table.loc["nothing", "effect"]) < 1e-5 < abs(table.loc["heads", "effect"])
    assert result.figure.axes
    (finding,) = interp.score(model, MANY[:2], ["a", "b"], edits=edit).contents().findings
    assert finding.startswith("The model is edited at layer 1 (heads).")


def test_a_pair_whose_span_differs_in_length_is_left_out_there_and_counted(tiny):
    sources, intos = (
        interp.read_examples([{"word": word} for word in words], template="Say {word}.")
        for words in (["ab", "cd", "efg"], ["xy", "zw", "u"])
    )
    sweep = interp.patching_sweep(tiny("qwen2"), sources, intos, ["a", "b"], over=["word", "last"])
    assert sweep.table.groupby("place")["n_examples"].max().to_dict() == {"last": 3, "word": 2}
    assert "1 of 3 pairs take no part at 'word'" in sweep.note
    assert "between the first and the last layer" in sweep.finding
    alone = interp.patching_sweep(tiny("qwen2"), sources[:2], intos[:2], ["a", "b"], over=["word"])
    assert sweep.table.query("place == 'word'")["effect"].tolist() == pytest.approx(
        alone.table["effect"].tolist(), abs=1e-5
    )


def test_patching_says_when_a_region_lies_elsewhere_in_the_source(tiny):
    left, right, other = (
        interp.Example(n, "Hi", image=noise(256, 256, n), regions=[[x, 0, x + 64, 64]])
        for n, x in enumerate((0, 128, 0))
    )
    moved, fixed = (
        interp.patching_sweep(tiny("qwen3_vl"), left, into, ["a", "b"], layers=1)
        for into in (right, other)
    )
    assert "lie elsewhere" in moved.contents().findings[0] and "lie elsewhere" not in fixed.note
