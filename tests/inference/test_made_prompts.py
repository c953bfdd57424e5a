"""Few-shot prompts, and answers as replies."""

import pytest
import torch

import interp

ROWS = [{"input": f"word{n}", "output": f"answer{n}"} for n in range(8)]


def shots_of(example):
    *shots, question = example.prompt.split("\n\n")
    return [shot.split(" -> ") for shot in shots], question


def test_shots_are_other_examples_and_shuffling_keeps_them_but_not_their_answers(tiny):
    examples = interp.read_examples(ROWS, template="{input} ->", chat=False)
    clean, shuffled = (
        interp.few_shot(examples, "output", n_shots=6, shuffled=s) for s in (False, True)
    )
    for before, example, other in zip(examples, clean, shuffled, strict=True):
        shots, question = shots_of(example)
        assert question == before.prompt and len({word for word, _ in shots}) == 6
        assert all(word[4:] == answer[6:] != before.id for word, answer in shots)
        words, answers = zip(*shots_of(other)[0], strict=True)
        assert list(words) == [word for word, _ in shots]
        assert all(
            answer[6:] not in (word[4:], before.id)
            for word, answer in zip(words, answers, strict=True)
        )
    zero, few = (
        interp.capture(tiny("qwen2"), e, tokens="input", layers=1) for e in (examples, clean)
    )
    assert few.table()[["id", "group", "token_text"]].equals(
        zero.table()[["id", "group", "token_text"]]
    )
    with pytest.raises(interp.InputError, match="has only 7"):
        interp.few_shot(examples, "output", n_shots=8)


def test_shots_in_a_chat_are_turns_and_never_of_the_same_group():
    rows = [
        {"prompt": r["input"], "system": "Be brief.", "group": n % 2, **r}
        for n, r in enumerate(ROWS)
    ]
    examples = interp.read_examples(rows, prefill="It is", label_columns=["input", "output"])
    first = interp.few_shot(examples, "output", n_shots=4)[0]
    texts = [(turn["role"], turn["content"][0]["text"]) for turn in first.turns]
    assert (
        texts[0] == ("system", "Be brief.")
        and texts[-1] == ("user", "word0")
        and first.prefill == "It is"
    )
    assert sorted(texts[2::2]) == [("assistant", f"It is answer{n}") for n in (1, 3, 5, 7)]


def test_answers_as_replies_give_the_contrast_of_plain_passes(gpt2):
    rows = [
        {"prompt": f"The {thing} was", "good": "great", "bad": "dull as dishwater"}
        for thing in ("film", "day")
    ]
    pairs = interp.with_answers(gpt2, rows, ["{good}", "{bad}"])
    assert [pair.reply.text for pair in pairs[:2]] == [" great", " dull as dishwater"]
    cache = interp.capture(gpt2, pairs, tokens="response", pool="last", layers=[3])
    vectors = interp.steering_vectors(cache, "answer_index", 0, 1, method="pairs")

    @torch.no_grad()
    def last(text):
        inputs = gpt2.tokenizer(text, return_tensors="pt").to(gpt2.device)
        return gpt2.module(**inputs, output_hidden_states=True).hidden_states[3][0, -1].cpu()

    expected = (
        sum(last(f"{r['prompt']} {r['good']}") - last(f"{r['prompt']} {r['bad']}") for r in rows)
        / 2
    )
    torch.testing.assert_close(vectors[3], expected, atol=1e-3, rtol=1e-4)
    with pytest.raises(interp.InputError, match="was fitted on"):
        interp.steering_sweep(gpt2, rows, vectors, answers=["{good}", "{bad}"])
