"""Texts that are tokenized together get the ids that the tokenizer gives each alone."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken

import interp
from interp.encoding.tokenizing import token_ids

PIECES = ["<a>", "<b>", "<a><c>", "<c>", "<word>", "<n>", " ", "  ", "\n", "é", "the", "x", "<"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


@pytest.fixture(scope="module", params=["bytes", "metaspace"])
def model(request, checkpoint):
    loaded = interp.load_model(checkpoint("llama"))
    if request.param == "metaspace":  # it puts a space before a text, but not after a special token
        letters = ["<unk>", "<s>", "</s>", "▁", "▁x", *"<>abcdehnortwxé\n"]
        vocabulary = {letter: id for id, letter in enumerate(letters)}
        loaded.tokenizer = transformers.LlamaTokenizer(vocabulary, [("▁", "x")], add_bos_token=True)
    loaded.tokenizer.add_tokens(
        [
            AddedToken("<a>", normalized=False, special=True),
            AddedToken("<a><c>", normalized=False, special=True),
            AddedToken("<b>", normalized=False, special=True, lstrip=True, rstrip=True),
            AddedToken("<word>", normalized=False, single_word=True),
            AddedToken("<n>", normalized=True),
        ]
    )
    return loaded


@given(opening=TEXTS, endings=st.lists(TEXTS, min_size=2, max_size=4), special=st.booleans())
def test_a_common_opening_changes_no_id(model, opening, endings, special):
    texts = [opening + ending for ending in endings]
    alone = [model.tokenizer(text, add_special_tokens=special)["input_ids"] for text in texts]
    assert token_ids(model, texts, special=special) == alone


def test_turns_that_are_added_to_a_list_later_are_not_an_examples(tiny):
    history = [{"role": "user", "content": "One"}]
    first = interp.Example("first", messages=history)
    history += [{"role": "assistant", "content": "Two"}, {"role": "user", "content": "Three"}]
    cache = interp.capture(tiny("llama"), [first, interp.Example("all", messages=history)])
    assert [len(record.messages) for record in cache.examples] == [1, 3]
