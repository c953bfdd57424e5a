"""Files as people save them read like clean ones, and what is wrong is named."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import interp
from interp.geometry import as_regions
from tests.reference import noise

CLEAN = (
    'id,prompt,score,ok,code\n007,"Hello, wörld",1.5,true,NA\n8,"Say ""hi""\ntwice",2,false,01\n'
)
EXPECTED = [
    ("007", "Hello, wörld", {"score": 1.5, "ok": True, "code": "NA"}),
    ("8", 'Say "hi"\ntwice', {"score": 2.0, "ok": False, "code": "01"}),
]


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return interp.read_examples(tmp_path / name, **options)


def summary(examples):
    return [(example.id, example.prompt, example.labels) for example in examples]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "My prompts,,,,\n\n" + CLEAN + ",,,,\n\n",
        "Prompt\n" + CLEAN,
        CLEAN.replace("id,prompt,score", " ID , Prompt,SCORE").replace("true", " TRUE"),
        'sep=;\nid;prompt;score;ok;code;\n007;Hello, wörld;1,5;TRUE;NA;\n;;;;;\n8;"Say ""hi""\ntwice";2;FALSE;01;',
        'id\tprompt\tscore\tok\tcode\n007\tHello, wörld\t1.5\ttrue\tNA\n8\t"Say ""hi""\ntwice"\t2\tfalse\t01',
    ],
)
def test_tables_as_saved_read_like_the_clean_one(tmp_path, text):
    assert summary(read(tmp_path, "data.CSV", text)) == EXPECTED


def test_every_kind_of_source_gives_the_same_examples(tmp_path):
    rows = [{"id": id, "prompt": prompt, **labels} for id, prompt, labels in EXPECTED]
    assert summary(read(tmp_path, "a.jsonl", "\n\n".join(map(json.dumps, rows)))) == EXPECTED
    assert summary(read(tmp_path, "a.json", json.dumps(rows, indent=2))) == EXPECTED
    assert (
        summary(interp.read_examples(pd.DataFrame(rows)))
        == summary(interp.read_examples(iter(rows)))
        == EXPECTED
    )
    renamed = read(
        tmp_path,
        "b.csv",
        CLEAN.replace("prompt", "The Question"),
        columns={"prompt": "the question"},
    )
    assert summary(renamed) == EXPECTED
    (grouped, _) = read(tmp_path, "b.csv", CLEAN, columns={"group": "code"})
    assert grouped.group == grouped.labels["code"] == "NA"
    assert [e.prompt for e in read(tmp_path, "a.txt", "# one\r\n\r\ntwo, three\n")] == [
        "# one",
        "two, three",
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "id,prompt\n1,a\n\n1,b\n", "line 4.*'1' is also that of a.csv line 2"),
        ("a.csv", "prompt\nHello, world\n", "line 2 has more cells"),
        ("a.csv", 'prompt,kind\nfine,a\n"open,b\nnext,c\n', "line 3 has unbalanced quotes"),
        ("a.csv", "prompt,kind\n,a\n", "line 2.*empty"),
        ("a.csv", "prompt;n\na;1,234\n", "line 2.*decimals or thousands"),
        ("a.csv", "question,kind\na,b\n", "--columns prompt question"),
        ("a.csv", "prompt,image\na,gone.png\n", "line 2.*gone.png does not exist"),
        ("a.csv", "prompt,group\na,\n", "group is empty"),
        ("a.csv", "prompt\nwörld\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": \n', "line 2 is not JSON"),
        ("a.jsonl", '{"messages": [{"content": "a"}]}', 'line 1.*needs a "role"'),
        ("a.txt", "####\n#S.E#\n####\n", "row 2 has 5 cells"),
        ("a.txt", "\n", "no examples"),
        ("a.xlsx", "PK", "Save a.xlsx as CSV"),
    ],
)
def test_errors_name_the_row_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(interp.InputError, match=message):
        read(tmp_path, name, text)


def test_folders_grids_masks_and_typed_mazes(tmp_path):
    (tmp_path / "cats").mkdir()
    noise(64, 32).save(tmp_path / "cats/a.PNG")
    (tmp_path / "cats/._a.PNG").write_text("a resource fork")
    (example,) = interp.read_examples(tmp_path, prompt="What?", grid=(2, 4))
    assert (example.id, example.labels, example.regions[-1].tolist()) == (
        "cats/a.PNG",
        {"folder": "cats"},
        [48, 16, 64, 32],
    )
    Image.fromarray(np.eye(32, 64, dtype=np.uint8)).save(tmp_path / "mask.png")
    rows = [
        {"image": "cats\\a.PNG", "masks": ["mask.png"]},
        {"image": "cats/a.PNG", "regions": "1x2", "region_labels": {"k": [1, 2]}},
    ]
    masked, gridded = read(tmp_path, "a.json", json.dumps(rows))
    assert as_regions(masked.regions).sum() == 32 and len(gridded.regions) == 2
    typed = read(tmp_path, "m.txt", "First maze\n# # # #\n# s e #\n\n\n#S.#\n##E#\n")
    assert [e.id for e in typed] == ["m-1-axes", "m-1-no-axes", "m-2-axes", "m-2-no-axes"]


def test_coco_boxes_polygons_and_run_lengths(tmp_path):
    noise(64, 32).save(tmp_path / "a.png")
    shapes = [[[8, 4, 24, 4, 24, 12, 8, 12]], {"size": [32, 64], "counts": [32, 64, 32 * 61]}]
    content = {
        "images": [
            {"id": 5, "file_name": "a.png", "width": 64, "height": 32},
        ],
        "annotations": [
            {"image_id": 5, "category_id": 1, "bbox": [8, 4, 16, 8], "segmentation": s}
            for s in shapes
        ],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (boxed,) = read(tmp_path, "coco.json", json.dumps(content))
    assert boxed.regions[0].tolist() == [8, 4, 24, 12] and boxed.region_labels == {
        "category": ["cat", "cat"]
    }
    polygon, runs = as_regions(interp.read_examples(tmp_path / "coco.json", masks=True)[0].regions)
    assert (
        polygon.sum() == polygon[4:12, 8:24].sum() == 128 and runs.sum() == runs[:, 1:3].sum() == 64
    )
    content["images"][0]["width"] = 128
    with pytest.raises(interp.InputError, match="image 5: It was annotated at 128x32"):
        read(tmp_path, "coco.json", json.dumps(content))


def words_of(model, cache):
    return model.tokenizer.decode(cache.table()["token_id"].tolist())


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_spans_and_responses_select_their_own_text(tiny, family):
    model = tiny(family)
    picture = [{"type": "image", "image": noise(256, 256)}] * model.sees
    turns = [
        {"role": "user", "content": [*picture, {"type": "text", "text": "Is the user in Köln?"}]},
        {"role": "assistant", "content": "  assistant says yes\n"},
    ]
    spans = {"who": "user", "both": [(17, 20), None, "Köln"], "twice": "s"}
    example = interp.Example("a", messages=turns, spans=spans)
    for tokens, text in (("response", "assistant says yes"), ("who", "user"), ("both", "Kölnyes")):
        cache = interp.capture(model, [example], tokens=tokens)
        assert words_of(model, cache) == text and cache.table()["position"].min() > 8
    parts = interp.capture(model, [example], tokens="both", pool="parts").read("a", 2)
    rows = cache.read("a", 2)
    assert np.allclose(
        parts, np.stack([rows[5:].mean(0), 0 * rows[0], rows[:5].mean(0)]), atol=1e-5
    )
    with pytest.raises(interp.InputError, match="occurs 8 times"):
        interp.capture(model, [example], tokens="twice")


def test_a_generator_may_redraw_one_canvas():
    canvas = Image.new("L", (4, 4))
    examples = interp.read_examples(
        {"image": canvas.paste(n, (0, 0, 4, 4)) or canvas} for n in range(3)
    )
    assert [example.image.getpixel((0, 0))[0] for example in examples] == [0, 1, 2]


def test_a_response_is_what_follows_the_thinking(tiny):
    turns = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "<think>yes</think>\nyes"},
    ]
    cache = interp.capture(tiny("qwen3_5"), [{"messages": turns}], tokens="response")
    assert words_of(tiny("qwen3_5"), cache) == "yes"


def test_a_generators_images_wait_on_disk(tmp_path):
    stream = (interp.Example(n, image=noise(16, 16, n)) for n in range(300))
    last = interp.read_examples(stream, spool=tmp_path)[-1]
    assert np.array_equal(Image.open(last.image), noise(16, 16, 299))
