"""A wrong type or value is refused under the name of its argument."""

import dataclasses

import numpy as np
import pytest

import interp

WRONG_FIELDS = {
    "id": [None, "", [1], float("nan")],
    "prompt": [5, ["a"], np.array(["a", "b"]), "\ud83d"],
    "system": [5],
    "image": [5, np.zeros((4, 4)), b"junk", "data:image/png;base64,A"],
    "messages": ["Hi", [], ["Hi"], [{"role": "user", "content": "\ud83d"}]],
    "regions": [5, "4x6", [1, 2, 3]],
    "region_labels": [["a"], {"a": 1}, {"a": [1]}],
    "region_images": [0, ["a"]],
    "labels": ["cat", None, {"a": object()}],
    "group": [float("nan"), np.array([1, 2]), ""],
    "spans": ["Hi", {"a": 1}, {"a": (0.5, 1)}, {"last": "Hi"}],
    "chat": ["false", None],
    "thinking": ["Hm."],
    "prefill": [True],
    "tools": ["add", {"name": "add"}, [len], [{}]],
    "bos": ["<s>", 1],
    "date": ["1 May", "2024-13-01", 2024],
    "token_ids": ["1 2", [], [-1], [1.5], [[1]]],
    "token_labels": [[1], {"a": 1}],
    "reply": ["Yes"],
    "labels_as_typed": [5],
    "data_name": [5],
    "origin": [5],
}
WRONG_ARGUMENTS = {
    "source": [None, 5, b"a.csv", ""],
    "columns": ["question", {"promt": "a"}, {"prompt": None}],
    "label_columns": [5],
    "template": [5, "{", "{}", "No field"],
    "prompt": [["a"]],
    "grid": ["4x6", 4, (0, 1), (1.5, 2)],
    "images": [5, "no such folder"],
    "masks": ["masks/"],
    "chat": ["no"],
    "thinking": ["no"],
    "bos": ["<s>"],
    "date": ["today"],
    "prefill": [1],
    "data_name": [1],
    "limit": [0, -1, 1.5, True],
    "sample": [0, 0.1],
    "seed": [None, -1],
    "split": [0.8, "train"],
    "config": [{}],
    "revision": [1],
    "spool": [True],
}


def cases(wrong):
    return [(name, value) for name, values in wrong.items() for value in values]


def test_every_field_has_a_case():
    assert WRONG_FIELDS.keys() == {field.name for field in dataclasses.fields(interp.Example)}


@pytest.mark.parametrize(("name", "value"), cases(WRONG_FIELDS))
def test_an_example_names_its_wrong_field(name, value):
    content = {} if name in ("messages", "token_ids") else {"prompt": "Hi"}
    with pytest.raises(interp.InputError, match=rf": .*\b{name}\b"):
        interp.Example(**{"id": "a", **content, name: value})


def test_numpy_values_are_taken_as_pythons():
    example = interp.Example(np.int64(3), "Hi", bos=np.True_, spans={"a": np.array([0, 1])})
    assert (example.id, example.spans) == ("3", {"a": (0, 1)}) and example.bos is True
