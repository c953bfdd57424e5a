"""The model is shown what the user gave, or the row is refused by name."""

import datetime
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

import interp
from tests.encoding.templates import Habits, chat, stored_text, tool, with_template
from tests.reference import error

REASONED = chat("Sum?", "<think>Two and two.</think>Four.")


class Day(datetime.datetime):
    @classmethod
    def now(cls):
        return cls(2025, 1, 1)


@st.composite
def rows(draw):
    """Each text has a word that occurs nowhere else."""
    pad = st.sampled_from(["", " ", "\n", "  \n"])
    roles = draw(
        st.lists(st.sampled_from(["user", "assistant"] * 3 + ["tool", "critic"]), max_size=4)
    )
    roles = ["system"] * draw(st.booleans()) + ["user", *roles]
    messages, words = [], []
    for number, role in enumerate(roles):
        words.append(f"word{number}é")
        turn = {"role": role, "content": draw(pad) + words[-1] + draw(pad)}
        if role == "assistant" and draw(st.booleans()):
            words.append(f"thought{number}")
            turn["content"] = f"<think>{words[-1]}</think>{turn['content']}"
        elif role == "assistant" and draw(st.booleans()):
            words.append(f"call{number}")
            function = {"name": words[-1], "arguments": {"x": number}}
            turn["tool_calls"] = [{"type": "function", "function": function}]
        messages.append(turn)
    row = {"id": "mine", "messages": messages, "thinking": draw(st.booleans())}
    if draw(st.sampled_from([False, False, True])):
        words.append("lookup")
        row["tools"] = [tool("lookup")]
    return row, words


def test_any_conversation_has_the_ids_of_apply_chat_template_or_is_refused(tiny, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", Day)
    outcomes = Counter()

    @settings(max_examples=150)
    @given(rows(), st.builds(Habits, **dict.fromkeys(Habits.__annotations__, st.booleans())))
    def check(row_and_words, habits):
        row, words = row_and_words
        model = with_template(tiny("qwen2"), habits)
        expected = model.tokenizer.apply_chat_template(
            row["messages"],
            tools=row.get("tools"),
            add_generation_prompt=row["messages"][-1]["role"] != "assistant",
            enable_thinking=row["thinking"],
        )["input_ids"]
        is_whole = all(word in model.tokenizer.decode(expected) for word in words)
        outcomes[is_whole] += 1
        options = {"tokens": "all", "layers": 0, "progress": False}
        if is_whole:
            assert interp.capture(model, [row], **options).table()["token_id"].tolist() == expected
        else:
            with pytest.raises(interp.InputError, match=r"mine.*(turn \d|lookup|call\d)"):
                interp.capture(model, [row], **options)

    check()
    assert min(outcomes[True], outcomes[False]) > 20


def test_a_human_is_the_user_and_a_skipped_role_is_refused(tiny):
    known = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}."
    model = with_template(tiny("qwen2"), known)
    assert stored_text(model, {"messages": [{"role": "human", "content": "Hi"}]}) == "Hi."
    # The same words in a turn that is shown must not hide the loss.
    turns = [*chat("Hi"), {"role": "critic", "content": "Hi"}]
    with pytest.raises(interp.InputError, match="turn 2, of the role 'critic'"):
        stored_text(model, {"messages": turns})


def test_tools_calls_and_thinking_reach_the_template(tiny):
    model = with_template(tiny("qwen2"), Habits(thinks=True, shows_tools=True, shows_calls=True))
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 2}'}}
    turns = [*chat("Sum?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    turns.append({"role": "tool", "content": "4"})
    text = stored_text(model, {"messages": turns, "tools": [tool("add")], "thinking": True})
    assert '"name": "add"' in text and "[add x=2]" in text and text.endswith("<think>")


def test_a_template_gets_one_date_which_is_recorded(tiny):
    model = with_template(tiny("qwen2"), Habits(dates=True))
    assert stored_text(model, {"prompt": "Hi"}).startswith("Today is 01 Jan 2025.")
    example = interp.Example("a", "Hi", date="1999-12-31")
    assert stored_text(model, example).startswith("Today is 31 Dec 1999.")
    assert interp.capture(model, [example], layers=0).row_spec(0).rendering.date == "1999-12-31"


def test_the_reply_is_found_after_reasoning_that_is_cut(tiny):
    model = with_template(tiny("qwen2"), Habits(cuts_reasoning=True))
    assert stored_text(model, {"messages": REASONED}, "response") == "Four."
    for tokens in ("all", "step"):
        with pytest.raises(interp.InputError, match="cuts the"):
            stored_text(model, {"messages": REASONED, "spans": {"step": "and two"}}, tokens)


def test_a_span_in_the_thinking_has_its_own_tokens(tiny):
    relaid = (
        "{% for m in messages %}{% set parts = m.content.split('</think>') %}"
        "{% if parts | length > 1 %}<think>\n{{ parts[0].split('<think>')[-1] | trim }}\n</think>\n"
        "{% endif %}{{ parts[-1] }}|{% endfor %}{% if enable_thinking %}{% endif %}"
    )
    model = with_template(tiny("qwen2"), relaid)
    row = {"messages": REASONED, "spans": {"steps": ["and two", "Four"]}}
    assert stored_text(model, row, "steps") == "and twoFour"
    parts = interp.capture(model, [row], tokens="steps", pool="parts", layers=2).vectors(2)
    tokens = interp.capture(model, [row], tokens="steps", layers=2).vectors(2)
    assert error(parts, torch.stack([tokens[:7].mean(0), tokens[7:].mean(0)])) < 1e-5


def test_a_part_without_tokens_is_no_row_of_zeros(tiny):
    row = {"prompt": "Hi there  ", "spans": {"words": ["Hi", (8, 10)]}}
    with pytest.raises(interp.InputError, match="only space"):
        interp.capture(tiny("qwen2"), [row], tokens="words", pool="parts")


@pytest.mark.parametrize("prefill", ["The answer is (", "It is "])
def test_a_prefill_is_left_open_for_scoring_and_generation(tiny, prefill):
    model = with_template(tiny("qwen2"), Habits(trims=True))
    text = f"<|im_start|>user\nA or B?<|im_end|>\n<|im_start|>assistant\n{prefill}"
    row = {"prompt": "A or B?", "prefill": prefill}
    assert stored_text(model, row) == text
    inputs = model.tokenizer(text, return_tensors="pt").to(model.device)
    logits = model.loaded()(**inputs).logits[0, -1].detach()
    difference = interp.logit_difference(model, [row], [40, 41]).item()
    assert difference == pytest.approx(float(logits[40] - logits[41]), abs=1e-4)
    expected = model.loaded().generate(**inputs, max_new_tokens=4, do_sample=False)[0, -4:]
    (answered,) = interp.generate(model, [row], max_new_tokens=4)
    assert list(answered.reply.token_ids) == expected.tolist()


def test_bos_and_token_ids_are_as_given(tiny):
    model = tiny("llama")
    assert stored_text(model, {"prompt": "Hi", "chat": False}) == "<s>Hi"
    assert stored_text(model, {"prompt": "Hi", "chat": False, "bos": False}) == "Hi"
    assert stored_text(model, {"prompt": "Hi", "bos": True}).count("<s>") == 1
    cache = interp.capture(model, [{"token_ids": [9, 7, 8]}], tokens="all", layers="final")
    ids = torch.tensor([[9, 7, 8]], device=model.device)
    expected = model.loaded().model(ids).last_hidden_state[0].detach().cpu()
    assert error(cache.vectors("final"), expected) < 1e-4


def test_slices_the_assistants_turns_and_the_last_token_of_a_span(tiny):
    model = tiny("qwen2")
    bare = {"prompt": "abcdef", "chat": False, "spans": {"middle": "bcd"}}
    assert stored_text(model, bare, slice(1, -1)) == stored_text(model, bare, "1:-1") == "bcde"
    assert stored_text(model, {"messages": chat("a", "bc", "d", "ef")}, "assistant") == "bcef"
    last = interp.capture(model, [bare], tokens="middle", pool="last", layers=3)
    assert error(last.vectors(3), interp.capture(model, [bare], tokens=3).vectors(3)) < 1e-5
    assert last.table()["token_text"].tolist() == ["d"]


def test_token_labels_follow_their_tokens_into_a_probe(tiny):
    texts = [f"x{n * 7919}a{n}b" for n in range(40)]
    rows = [
        {"prompt": t, "chat": False, "token_labels": {"digit": [c.isdigit() for c in t]}}
        for t in texts
    ]
    cache = interp.capture(tiny("qwen2"), rows, tokens="1:", layers=0)
    table = cache.table()
    assert table["digit"].tolist() == table["token_text"].str.isdigit().tolist()
    head = interp.fit_probes(cache, "digit", baselines=False).best
    assert head.predict(cache.vectors(0)) == table["digit"].tolist()


def test_a_capture_first_says_how_it_read_the_examples(tiny, capsys):
    rows = [{"messages": chat(f"Q{n}", "Yes"), "honest": n % 2} for n in range(6)]
    interp.capture(tiny("qwen2"), rows, layers=0)
    printed = capsys.readouterr().err
    assert r"user\nQ0<|im_end|>" in printed and r"'\n' in 6 of 6" in printed
    assert "Labels: 'honest'" in printed


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.parametrize("prefill", ["Hm", "<think>\nHm", "<think>\nHm</think>It is"])
def test_a_prefill_begins_the_thinking_whoever_opens_it(tiny, opening, prefill):
    turns = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}"
    model = with_template(tiny("qwen2"), turns + "{{ " + repr(opening) + " }}")
    row = {"prompt": "Q", "prefill": prefill, "thinking": True}
    assert stored_text(model, row) == "Q|<think>\n" + prefill.removeprefix("<think>\n")
    with pytest.raises(interp.InputError, match="chat template has none"):
        stored_text(with_template(tiny("qwen2"), Habits()), row)


def test_thinking_that_was_cut_off_is_no_response(tiny):
    with pytest.raises(interp.InputError, match="no response"):
        stored_text(tiny("qwen2"), {"messages": chat("Q", "<think>Hm, let me")}, "response")


def test_token_labels_are_not_given_to_tokens_in_another_order(tiny):
    row = {"prompt": "abc", "token_labels": {"kind": ["last", "before"]}}
    with pytest.raises(interp.InputError, match="order"):
        interp.capture(tiny("qwen2"), [row], tokens=[-1, -2])


def test_the_summary_shows_a_bos_that_is_added(gpt2, capsys):
    interp.capture(gpt2, [{"prompt": "Hi", "bos": True}], layers=0)
    assert "'<|endoftext|>Hi'" in capsys.readouterr().err


def test_a_closing_tag_is_only_text_for_a_model_that_does_not_think(tiny):
    row = {"messages": chat("How?", "End with </think> always")}
    model = with_template(tiny("qwen2"), Habits())
    assert stored_text(model, row, "response") == "End with </think> always"
