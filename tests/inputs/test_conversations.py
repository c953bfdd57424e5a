"""Every turn, image and tool of a row reaches its example, or the row is refused."""

import base64
import json
import warnings

import numpy as np
import pytest

import interp
from interp.images import open_image
from tests.inputs.files import one, png, read, shown
from tests.reference import noise

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.png", "b.png"):
        noise(16, 16).save(name)


def user(content):
    return {"role": "user", "content": content}


def test_human_and_gpt_are_the_user_and_the_assistant():
    turns = [{"role": "human", "content": "Hi"}, {"role": "gpt", "content": "Yes?"}]
    assert shown(interp.Example("a", messages=turns)) == [("user", "Hi"), ("assistant", "Yes?")]


def test_a_sharegpt_row_keeps_its_system_prompt_calls_and_observations():
    turns = [
        {"from": "human", "value": "1+1?"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 1}}'},
        {"from": "observation", "value": "2"},
    ]
    example = one({"conversations": turns, "system": "Be brief", "tools": json.dumps([TOOL])})
    assert shown(example) == [
        ("system", "Be brief"),
        ("user", "1+1?"),
        ("assistant",),
        ("tool", "2"),
    ]
    assert example.turns[2]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert example.tools == [TOOL] and example.labels == {}


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        ({"image": "a.png", "conversations": [{"from": "human", "value": "<image>\nWhat?"}]}, ["a.png", "What?"]),
        ({"image": "a.png", "conversations": [{"from": "human", "value": "What?\n<image>"}]}, ["What?", "a.png"]),
        ({"messages": [user("<image>Who?")], "images": ["a.png"]}, ["a.png", "Who?"]),
        ({"messages": [user("Who?")], "images": ["a.png", "b.png"]}, ["a.png", "b.png", "Who?"]),
        ({"messages": [user([{"type": "text", "text": "Who?"}, {"type": "image", "text": None}])], "images": ["b.png"]}, ["Who?", "b.png"]),
        ({"prompt": "Is <image> like <image>?", "image": ["a.png", "b.png"]}, ["Is ", "a.png", " like ", "b.png", "?"]),
        ({"prompt": [user("Who?")], "images": ["a.png"]}, ["a.png", "Who?"]),
        ({"prompt": "Who?", "images": ["a.png"]}, ["a.png", "Who?"]),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "input_text", "text": "Who?"}])]}, ["a.png", "Who?"]),
        ({"prompt": "Who?", "messages": [user("Who?")]}, ["Who?"]),
    ],
)  # fmt: skip
def test_images_and_text_both_arrive_in_their_order(row, parts):
    assert shown(one(row)) == [("user", *parts)]


def test_a_data_url_gives_its_pixels_and_is_decoded_once():
    url = "data:image/png;base64," + base64.b64encode(png(noise(16, 8))).decode()
    example = interp.Example(
        "a", messages=[user([{"type": "image_url", "image_url": {"url": url}}])]
    )
    assert np.array_equal(open_image(example.images[0]), noise(16, 8))
    assert example.images[0] is example.images[0]


def test_a_tool_call_needs_no_content_and_its_arguments_are_parsed():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {**user("Add"), "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    asked, called, answered = one({"messages": turns}).turns
    assert "tool_calls" not in asked and answered["tool_call_id"] == "1"
    assert called["content"] == []
    assert called["tool_calls"] == [{**call, "function": {"name": "add", "arguments": {"a": 1}}}]
    assert call["function"]["arguments"] == '{"a": 1}'


def test_an_alpaca_row_is_a_question_and_its_answer(tmp_path):
    table = "instruction,input,output\nRound it.,1.50,2\nGreet.,,Hi\n"
    first, second = read(tmp_path, "a.csv", table)
    assert shown(first) == [("user", "Round it.\n\n1.50"), ("assistant", "2")]
    assert shown(second) == [("user", "Greet."), ("assistant", "Hi")]
    _, unanswered = read(tmp_path, "a.csv", table, label_columns=["output"])
    assert shown(unanswered) == [("user", "Greet.")] and unanswered.labels == {"output": "Hi"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "a.png", "text": "Is there a cup?"}, "'text' would go unused.*--columns prompt text"),
        ({"image": "a.png", "Question": "A cup?"}, "'Question' would go unused"),
        ({"image": "a.png", "dialog": [user("A cup?")]}, "--columns messages dialog"),
        ({"prompt": "A cup?", "image_path": "a.png"}, "--columns image image_path"),
        ({"prompt": "A cup?", "image": "a.png", "depth": noise(8, 8)}, "'depth' would go unused"),
        ({"prompt": "Who sings?", "audio": "a.wav"}, "'audio' would go unused"),
        ({"messages": [user("<image><image>")], "images": ["a.png"]}, "1 images.*places for 2"),
        ({"messages": [user("<image>Who?")], "image": "a.png", "spans": {"w": [7, 10]}}, "as phrases"),
        ({"messages": [user("Hi")], "prompt": "Bye"}, "not both"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}])]}, "not fetched"),
        ({"messages": [user(None)]}, "messages must be text"),
        ({"prompt": "Hi", "thinking": "yes"}, "--label-columns thinking"),
    ],
)  # fmt: skip
def test_content_that_would_be_lost_is_refused(row, message):
    with pytest.raises(interp.InputError, match=f"row 0.*{message}"):
        one(row)


def test_unused_text_beside_a_prompt_warns_unless_it_is_shown_or_named_a_label():
    with pytest.warns(UserWarning, match="'context' would go unused"):
        assert one({"prompt": "Who?", "context": "Al ran."}).labels == {"context": "Al ran."}
    with warnings.catch_warnings(action="error"):
        one({"prompt": "Al ran. Who?", "context": "Al ran."})
        captioned = one({"image": "a.png", "text": "A cup"}, label_columns=["text"])
    assert captioned.labels == {"text": "A cup"}


def test_settings_in_a_row_are_fields_and_win_over_the_defaults(tmp_path):
    own = {"thinking": True, "bos": False, "chat": True, "prefill": "\n", "tools": [TOOL]}
    rows = [{"prompt": "a", **own}, "b", {"token_ids": [3, 4], "token_labels": {"k": [0, 1]}}]
    first, second, third = interp.read_examples(
        rows, chat=False, bos=True, prefill="(", date="2024-02-03"
    )
    assert {name: getattr(first, name) for name in own} == own and first.labels == {}
    assert (second.chat, second.bos, second.prefill, second.date) == (
        False,
        True,
        "(",
        "2024-02-03",
    )
    assert (third.token_ids, third.token_labels, third.prefill) == ((3, 4), {"k": [0, 1]}, None)
    (typed,) = read(tmp_path, "a.csv", "prompt,thinking,prefill\nHi,TRUE,01\n")
    assert (typed.thinking, typed.prefill, typed.labels) == (True, "01", {})
    assert read(tmp_path, "a.csv", 'token_ids\n"[5, 6]"\n')[0].token_ids == (5, 6)


def test_a_label_with_the_name_of_a_field_stays_a_label():
    labels = {"date": "1914-07-28", "thinking": "Hm.", "tools": ["saw"], "chat": 17, "images": 3}
    example = one({"prompt": "Hi", **labels})
    assert example.labels == labels
    assert (example.date, example.thinking, example.tools) == (None, False, None)
    assert one({"prompt": "Hi", **labels}, columns={"date": "date"}).date == "1914-07-28"
