"""Files, folders and data sets give their own rows, and nothing else."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import tyro

import interp
from experiments._input_options import InputOptions
from interp.images import is_embedded, open_image
from tests.inputs.files import png, prompts, write
from tests.reference import noise


@pytest.fixture(autouse=True)
def two_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, "a.csv", "id,prompt\n1,one\n2,two\n")
    write(tmp_path, "b.jsonl", '{"id": 1, "prompt": "three"}')


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    module = pytest.importorskip("datasets")
    monkeypatch.setattr(module.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(module.config, "HF_HUB_OFFLINE", True)
    return module


def test_a_list_of_file_names_is_read_with_the_file_as_a_label():
    for source in (["a.csv", "b.jsonl"], map(Path, ["a.csv", "b.jsonl"])):
        assert [(e.id, e.prompt, e.labels["file"]) for e in interp.read_examples(source)] == [
            ("a.csv/1", "one", "a.csv"),
            ("a.csv/2", "two", "a.csv"),
            ("b.jsonl/1", "three", "b.jsonl"),
        ]
    assert prompts(interp.read_examples(["a.csv"])) == ["one", "two"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (["gone.csv"], "gone.csv does not exist"),
        (["a.csv", "Hello"], "'a.csv' names a file, but other items do not"),
        (["Hello", "gone.csv"], "'gone.csv' names a file, but other items do not"),
        (["docs"], "may be a prompt or the folder"),
        (["a.csv", "./a.csv"], "one file twice"),
        ("A long prompt. " * 100, "Give prompts in a list"),
    ],
)
def test_a_string_that_could_be_a_file_is_never_a_prompt(source, message):
    Path("docs").mkdir()
    with pytest.raises(interp.InputError, match=message):
        interp.read_examples(source)


def test_prompts_stay_prompts():
    Path("docs").mkdir()
    texts = ["docs", ".", ".csv", "long " * 2000]
    assert prompts(interp.read_examples([*texts, {"prompt": "a.csv"}])) == [*texts, "a.csv"]


def test_our_own_output_in_a_folder_of_images_is_not_input(tmp_path):
    ours = ["run/shards/a.png", "run/probes/b.png", "begun/c.png", "result/d.png", "token-grid.png"]
    theirs = ["cats/a.png", "dogs/shards/b.png"]
    for name in ours + theirs:
        noise(8, 8).save(write(tmp_path / "photos", name, ""))
    about = {"title": "", "notes": [], "tables": [], "figures": ["d"], "cache": ""}
    write(tmp_path, "photos/run/manifest.json", {"format": "interp-cache"})
    write(tmp_path, "photos/begun/.interp/whole.lock", "")
    write(tmp_path, "photos/result/about.json", about)
    write(tmp_path, "photos/cats/about.json", {"title": "My cats"})
    write(tmp_path, "photos/dogs/manifest.json", ["b.png"])
    assert [example.id for example in interp.read_examples("photos")] == theirs


def test_a_sample_is_seeded_even_and_keeps_the_ids_of_its_rows():
    texts = [f"p{n}" for n in range(1000)]
    sample = interp.read_examples(texts, sample=100, seed=1)
    numbers = [int(example.id) for example in sample]
    assert prompts(sample) == [f"p{n}" for n in sorted(set(numbers))] and len(sample) == 100
    assert 400 < np.mean(numbers) < 600
    assert prompts(interp.read_examples(iter(texts), sample=100, seed=1)) == prompts(sample)
    assert prompts(interp.read_examples(texts, sample=100, seed=2)) != prompts(sample)


def test_a_limit_stops_reading_and_says_which_files_it_never_reached():
    assert prompts(interp.read_examples(iter(["a", "b", None]), limit=2)) == ["a", "b"]
    with pytest.warns(UserWarning, match="No example comes from 'b.jsonl'"):
        interp.read_examples(["a.csv", "b.jsonl"], limit=1)


@pytest.mark.parametrize("form", ["a.parquet", "a.feather", "a.arrow", "table", "frame"])
def test_arrow_data_gives_images_turns_and_labels(form):
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "user", "content": "Hi", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    image = {"bytes": png(noise(16, 8)), "path": None}
    table = pa.Table.from_pylist([{"messages": turns, "img": image, "tags": [1, 2]}])
    pyarrow.parquet.write_table(table, "a.parquet")
    pyarrow.feather.write_feather(table, "a.feather")
    with pa.ipc.new_stream("a.arrow", table.schema) as stream:
        stream.write_table(table)
    source = {"table": table, "frame": pd.read_parquet("a.parquet")}.get(form, form)
    (example,) = interp.read_examples(source)
    assert np.array_equal(open_image(example.images[0]), noise(16, 8))
    assert is_embedded(example.images[0])
    assert example.turns[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert "tool_calls" not in example.turns[0] and example.labels == {"tags": [1, 2]}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_damaged_file_is_named(tmp_path, name):
    with pytest.raises(interp.InputError, match=f"Cannot read .*{name}"):
        interp.read_examples(write(tmp_path, name, "not a table at all"))


def test_a_dataset_is_read_in_its_own_order_in_memory_and_from_disk(datasets):
    columns = {"prompt": list("abc"), "image": [noise(8, 8, n) for n in range(3)]}
    data = datasets.Dataset.from_dict(columns).select([2, 0])
    data.save_to_disk("one")
    datasets.DatasetDict(train=data.select([1]), test=data).save_to_disk("both")
    for source, split in ((data, None), ("one", None), ("both", "test")):
        examples = interp.read_examples(source, split=split)
        assert prompts(examples) == ["c", "a"]
        assert np.array_equal(open_image(examples[0].image), noise(8, 8, 2))
    assert prompts(interp.read_examples(data.to_iterable_dataset())) == ["c", "a"]
    with pytest.raises(interp.InputError, match="splits 'train', 'test'"):
        interp.read_examples("both")


def test_a_data_set_is_loaded_by_name_and_split(tmp_path, datasets):
    for split in ("train", "test"):
        write(tmp_path, f"lab/words/{split}.jsonl", json.dumps({"prompt": f"to {split}"}))
    assert prompts(interp.read_examples("lab/words", split="test", revision="main")) == ["to test"]
    with pytest.raises(interp.InputError, match=r"lab/words.*Unknown split"):
        interp.read_examples("lab/words", split="tune")
    with pytest.raises(interp.InputError, match="--split"):
        interp.read_examples("lab/words")


def test_command_options_reach_the_examples():
    argv = "--inputs a.csv b.jsonl --template Q:{prompt} --sample 3 --bos True --prefill ("
    options = tyro.cli(InputOptions, args=argv.split())
    examples = options.examples()
    assert prompts(examples) == ["Q:one", "Q:two", "Q:three"]
    assert (examples[0].bos, examples[0].prefill) == (True, "(")
    assert options.files() == [Path("a.csv"), Path("b.jsonl")] and not options.is_mazes
    mazes = InputOptions(no_chat=True, limit=1)
    assert mazes.is_mazes and mazes.files() == []
    assert [example.chat for example in mazes.examples()] == [False]


def test_an_image_from_bytes_gives_the_activations_of_its_file(tiny):
    noise(256, 256).save("a.png")
    rows = [
        {"prompt": "Hi", "image": image}
        for image in ("a.png", {"bytes": Path("a.png").read_bytes()})
    ]
    from_file, from_bytes = (interp.capture(tiny("qwen3_5"), [row]).read("0", 1) for row in rows)
    assert np.array_equal(from_file, from_bytes)


def test_a_sentence_may_end_in_a_files_name():
    prompts = ["What is in package.json", "Describe the file cat.png"]
    assert [example.prompt for example in interp.read_examples(prompts)] == prompts


def test_parquet_gives_the_same_rows_through_pandas_and_by_its_path(tmp_path):
    tools = [
        [{"name": "a", "parameters": {"city": "text"}}],
        [{"name": "b", "parameters": {"n": "int"}}],
    ]
    table = pd.DataFrame({"x": np.array([0.1, 2.7], np.float32), "tools": tools})
    table.to_parquet(tmp_path / "rows.parquet")
    for source in (tmp_path / "rows.parquet", pd.read_parquet(tmp_path / "rows.parquet")):
        examples = interp.read_examples(source, template="x={x}")
        assert [example.prompt for example in examples] == ["x=0.1", "x=2.7"]
        assert [example.tools for example in examples] == tools


def test_a_prompt_that_no_row_would_get_is_refused():
    with pytest.raises(interp.InputError, match="prompt would not reach the model"):
        interp.read_examples([{"input": "hot"}], columns={"prompt": "input"}, prompt="Antonym?")
