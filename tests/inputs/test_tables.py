"""Cells arrive as they were written, and templates place them."""

import numpy as np
import pandas as pd
import pytest

import interp
from tests.inputs.files import one, prompts, read


@pytest.mark.parametrize("cell", ['"  Paris is big"', "  Paris is big"])
def test_a_span_in_a_csv_counts_the_spaces_of_its_cell(tmp_path, cell):
    (example,) = read(tmp_path, "a.csv", f'spans,prompt\n"{{""city"": [2, 7]}}",{cell}\n')
    assert example.prompt[slice(*example.spans["city"])] == "Paris"


def test_spaces_after_every_comma_of_the_header_are_layout(tmp_path):
    assert prompts(read(tmp_path, "a.csv", 'id, prompt\n1, Hi\n2, " a, b"\n')) == ["Hi", " a, b"]


def test_quotes_in_a_tsv_do_not_swallow_rows(tmp_path):
    texts = ["one", '"Hello there', "three", "four", 'bye now"']
    table = "prompt\tn\n" + "".join(f"{text}\t{n}\n" for n, text in enumerate(texts))
    assert prompts(read(tmp_path, "a.tsv", table)) == texts
    for ambiguous in (table + "short\n", "prompt\n" + "\n".join(texts)):
        with pytest.raises(interp.InputError, match="line 3 is ambiguous"):
            read(tmp_path, "a.tsv", ambiguous)


def test_a_tsv_that_pandas_quoted_reads_back(tmp_path):
    texts = ['"Hi" she said', "two\nlines", "a\ttab"]
    table = pd.DataFrame({"prompt": texts, "n": range(3)}).to_csv(sep="\t", index=False)
    assert prompts(read(tmp_path, "a.tsv", table)) == texts


def test_a_word_list_may_hold_its_own_header(tmp_path):
    words = read(tmp_path, "a.csv", "word\napple\nword\nWord\npear\n", columns={"prompt": "word"})
    assert prompts(words) == ["apple", "word", "Word", "pear"]


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,000.5", "2", "3,000"], [1000.5, 2.0, 3000.0]),
        (["1.000,5", "2", "3.000"], [1000.5, 2.0, 3000.0]),
        (["1\xa0000,5", "2"], [1000.5, 2.0]),
        (["1,000,000", "2,000"], [1000000, 2000]),
    ],
)
def test_grouped_digits_are_numbers_where_the_column_settles_the_marks(tmp_path, cells, numbers):
    table = "prompt;size\n" + "".join(f"a;{cell}\n" for cell in cells)
    assert [example.labels["size"] for example in read(tmp_path, "a.csv", table)] == numbers


@pytest.mark.parametrize("form", ["frame", "dicts", "csv", "jsonl", "parquet"])
def test_class_numbers_with_a_gap_stay_integers(tmp_path, form):
    table = pd.DataFrame({"prompt": list("abc"), "kind": [0, None, 2], "size": [1, None, 2.5]})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "a.parquet")
    source = {"frame": table, "dicts": table.to_dict("records")}.get(form, tmp_path / f"a.{form}")
    labels = [example.labels for example in interp.read_examples(source)]
    assert [repr(row["kind"]) for row in labels] == ["0", "None", "2"]
    assert [repr(row["size"]) for row in labels] == ["1.0", "None", "2.5"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": float("nan")}, "It is empty"),
        ({"prompt": "a", "group": np.float32("nan")}, "group is empty"),
        ({"prompt": "a", "group": pd.NA}, "group is empty"),
        ({"prompt": np.array(["a", "b"])}, "prompt must be text"),
        ({"prompt": "a", "group": np.array([1, 2])}, "group must be text"),
    ],
)
def test_a_missing_value_or_an_array_is_no_text(row, message):
    with pytest.raises(interp.InputError, match=message):
        one(row)


def test_half_an_emoji_names_its_row(tmp_path):
    with pytest.raises(interp.InputError, match=r"line 2.*half a character in its prompt"):
        read(tmp_path, "a.jsonl", '{"prompt": "\\ud83d\\ude00"}\n{"prompt": "\\ud83d"}\n')


def test_a_template_takes_cells_as_typed_and_makes_each_a_span(tmp_path):
    template = "{Last} pays {price} ({price:.0f}) {{to}} {last}"
    (example,) = read(tmp_path, "a.csv", "last,price\nOz,1.70\n", template=template)
    assert example.prompt == "Oz pays 1.70 (2) {to} Oz"
    assert example.spans == {"Last": (0, 2), "price": [(8, 12), (14, 15)], "last_text": (22, 24)}
    assert example.labels == {"last": "Oz", "price": 1.7}
    assert one("Rome", template="Where is {prompt}?").prompt == "Where is Rome?"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"city": "a"}, "needs the column 'name'. There are 'city'"),
        ({"name": None}, "name is missing"),
        ({"name": ["a"]}, "Name a part"),
        ({"name": "a", "prompt": "b"}, "would replace its prompt"),
    ],
)
def test_a_template_never_hides_what_it_cannot_fill(row, message):
    with pytest.raises(interp.InputError, match=message):
        one(row, template="Where is {name}?")


def test_dots_lead_into_nested_fields():
    row = {"positive": {"prompt": "Good", "score": 1}, "answers": ["x", "y"]}
    example = one(row, columns={"prompt": "positive.prompt"})
    assert (example.prompt, example.labels) == (
        "Good",
        {"positive.score": 1, "answers": ["x", "y"]},
    )
    assert one(row, template="{positive.prompt}: {answers[1]}").prompt == "Good: y"
