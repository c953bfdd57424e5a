"""What a finished cache says about its rows and itself, without the model."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import interp
from caches import writer
from experiments import cache as command
from tests.reference import MANY, image_examples, noise


def test_a_moved_cache_opens_without_the_model_or_its_libraries(tiny, tmp_path):
    noise(256, 256).save(tmp_path / "a.png")
    example = interp.Example("a", image=tmp_path / "a.png", regions=[(0, 0, 9, 9)])
    expected = interp.capture(tiny("qwen3_5"), [example], out=tmp_path / "old").regions("a", 1)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "a.png").unlink()
    script = (
        "import interp, sys; assert 'torch' not in sys.modules; c = interp.open_cache(sys.argv[1]);"
        "c.image('a'); interp.make_report(c); print(c.regions('a', 1)[0, 0].item());"
        "assert not {'transformers', 'nnsight'} & set(sys.modules)"
    )
    assert (
        float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "new"]))
        == expected[0, 0]
    )


def test_batches_hold_each_row_once_and_mix_shards(tiny, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    cache = interp.capture(tiny("qwen2"), MANY, tokens="all", layers=[1])
    x, rows = cache.read_layer(1)
    where = {place: n for n, place in enumerate(zip(rows["id"], rows["position"], strict=True))}
    batches = list(cache.batches(1, 100))
    order = [
        where[place]
        for _, table in batches
        for place in zip(table["id"], table["position"], strict=True)
    ]
    assert sorted(order) == list(range(len(x))) and torch.equal(
        torch.cat([b for b, _ in batches]), x[order]
    )
    assert {len(b) for b, _ in batches[:-1]} == {100} and batches[0][1]["id"].nunique() > 10


def test_rows_carry_their_tokens_text(smollm):
    example = interp.Example("a", "The maze is unsolvable", chat=False)
    table = interp.capture(smollm, [example], tokens="all", layers=[0]).table()
    assert table["token_text"].tolist() == ["The", " maze", " is", " un", "sol", "vable"]


def test_a_token_keeps_the_space_that_sentencepiece_drops_at_the_start_of_a_text(checkpoint):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import TokenizersBackend

    pieces = [("<unk>", 0.0), ("▁a", -1.0), ("▁big", -1.0), ("▁maze", -1.0), ("s", -1.0)]
    core = Tokenizer(models.Unigram(pieces, unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Metaspace()
    model = interp.load_model(
        checkpoint("qwen2"), processor=TokenizersBackend(tokenizer_object=core)
    )
    table = interp.capture(model, ["big mazes"], tokens="all", layers=[0]).table()
    assert table["token_text"].tolist() == [" big", " maze", "s"]
    assert model.tokenizer.decode([3]) == "maze"


def test_a_thumbnails_rows_are_marked_even_when_they_are_the_only_ones(tiny):
    model = tiny("idefics3")
    example = interp.Example("a", "Hi", image=noise(384, 384))
    table = interp.capture(model, [example], tokens="all", layers=[0]).table()
    visual = table[table["token_id"] == model.config.image_token_id]
    assert visual["thumbnail"].tolist() == [False] * 9 * 16 + [True] * 16
    assert table["thumbnail"].sum() == 16
    last = visual["position"].tolist()[-3:]
    assert interp.capture(model, [example], tokens=last, layers=[0]).table()["thumbnail"].all()


def test_a_cache_records_how_its_rows_were_made(tiny):
    model = tiny("llama")
    spec = interp.capture(model, ["Hi"], tokens="all", pool="mean", site="mlp").row_spec(2)
    assert (spec.weights, spec.dtype) == (model.weights_id(), "float32")
    assert (spec.tokens, spec.pool, spec.site, spec.layer) == ("all", "mean", "mlp", 2)
    assert (spec.rendering.chat, spec.rendering.thinking, spec.rendering.bos) == (True, False, True)
    bare = interp.Example("bare", "Hi", chat=False)
    assert interp.capture(tiny("qwen2"), [bare]).row_spec(0).rendering == replace(
        spec.rendering, chat=False, bos=False, template=None
    )
    mixed = interp.capture(model, [bare, interp.Example("chat", "Hi")]).row_spec(0)
    assert mixed.rendering.chat is None and mixed.rendering.bos is True


def test_a_cache_records_our_version_and_each_command_or_call_that_changed_it(
    tiny, checkpoint, tmp_path
):
    from interp.defaults import VERSION

    (tmp_path / "my words.txt").write_text("one\ntwo\n")
    inputs = ["--inputs", tmp_path / "my words.txt", "--layers", "1"]
    command.main(["--model", checkpoint("qwen2"), *inputs, "--out", tmp_path / "run"])
    cache = interp.capture(tiny("qwen2"), ["one", "two"], layers=[3], out=tmp_path / "run")
    first, second = cache.info["runs"]
    assert first["command"].startswith("python -m experiments.cache --model ")
    assert "my words.txt' --layers 1" in first["command"]
    assert "<2 examples>, tokens='last', layers=[3]" in second["command"]
    assert first["interp"] == cache.info["versions"]["interp"] == VERSION


def test_vectors_and_their_table_agree_under_every_pool(tiny):
    example = interp.Example("a", "one two three", spans={"words": ["one", "three"]})
    cache = interp.capture(tiny("qwen2"), [example], tokens="words", pool="parts")
    for pool, n_rows in ((None, 2), ("parts", 2), ("mean", 1), ("concat", 1)):
        vectors, table = cache.read_layer(1, pool=pool)
        assert len(vectors) == len(table) == n_rows
    with pytest.raises(interp.InputError, match="no pool 'typo'"):
        cache.table(pool="typo")


def test_examples_without_regions_lie_between_those_with_them(tiny):
    examples = image_examples()[:4]
    examples[1] = replace(examples[1], regions=[(0, 0, 64, 64), (0, 64, 200, 392)])
    examples[3] = replace(examples[3], regions=[(100, 0, 320, 99)])
    cache = interp.capture(tiny("qwen3_5"), examples, layers=[2])
    vectors, table = cache.read_layer(2, pool="regions")
    expected = [
        interp.geometry.area_weights(examples[n].regions, cache.token_boxes(n)) @ cache.read(n, 2)
        for n in (1, 3)
    ]
    assert table["id"].tolist() == ["1", "1", "3"]
    torch.testing.assert_close(vectors, torch.cat(expected))


def test_an_id_that_is_given_twice_selects_its_example_once(tiny):
    cache = interp.capture(tiny("qwen2"), MANY[:3], tokens="all", layers=[0])
    assert [record.id for record in cache.select(cache.table()["id"][::-1]).examples] == list("210")
