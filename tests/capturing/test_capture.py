"""Captured values equal one plain transformers pass for each example."""

import copy

import pytest
import torch
import transformers

import interp
from interp.encoding.encoder import Encoder
from interp.tracing import run
from interp.tracing.engine import Engine
from tests.checkpoints import TEXT_FAMILIES, UNSHARED_FAMILIES, VISION_FAMILIES
from tests.reference import (
    SMOLLM,
    assert_matches_plain,
    error,
    image_examples,
    noise,
    plain_blocks,
    plain_inputs,
    plain_layers,
    text_examples,
)


@pytest.fixture(params=[100, 4096], ids=["many passes", "one pass"])
def budget(request, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: request.param)


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *UNSHARED_FAMILIES])
def test_text_matches_plain(tiny, family, budget):
    model, examples = tiny(family), text_examples()
    assert model.architecture.shares_prefixes == (family in TEXT_FAMILIES)
    caches = [interp.capture(model, examples, tokens=tokens) for tokens in ("all", "last")]
    assert_matches_plain(model, examples, *caches)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_images_match_plain(tiny, family, budget):
    model, examples = tiny(family), image_examples()
    caches = [interp.capture(model, examples, tokens=t) for t in ("all", "last", "image")]
    assert_matches_plain(model, examples, *caches)
    assert error(caches[2].read("0", 2), caches[2].read("3", 2)) > 0.01
    mixed = [examples[0], interp.Example("words", "No image here.")]
    assert_matches_plain(model, mixed, interp.capture(model, mixed))


def test_an_unknown_vision_model_captures_and_says_that_its_geometry_is_unknown(tiny):
    model, examples = tiny("vipllava"), image_examples()
    with pytest.warns(match="geometry of .* is unknown"):
        cache = interp.capture(model, examples)
    assert_matches_plain(model, examples, cache)
    with pytest.raises(interp.InputError, match="unknown"):
        cache.token_boxes("0")


@pytest.mark.parametrize("name", ["smollm", "gpt2"])
def test_real_text_models_match_plain(name, request):
    model, examples = request.getfixturevalue(name), text_examples()
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))


def test_real_smolvlm_matches_plain(smolvlm):
    examples = image_examples()[1:3]
    caches = [interp.capture(smolvlm, examples, tokens=tokens) for tokens in ("image", "last")]
    assert_matches_plain(smolvlm, examples, *caches)


def test_real_smollm_matches_transformer_lens(smollm):
    from transformer_lens.model_bridge import TransformerBridge

    example, sites = text_examples()[0], ("residual", "attention", "mlp")
    bridge = TransformerBridge.boot_transformers(SMOLLM, device="cpu", dtype=torch.float32)
    _, expected = bridge.run_with_cache(plain_inputs(smollm, example)["input_ids"].cpu())
    got = interp.capture(smollm, [example], tokens="all", site=sites).to_transformer_lens()
    assert len(got) == 4 * 30 + 2
    assert error(got.decompose_resid().sum(0), expected["resid_post", 29]) < 1e-4
    for name in got:
        assert error(got[name], expected[name]) < 1e-4, name
    assert error(got["resid_post", -1], expected["resid_post", 29]) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "gpt2", "qwen3_5_text", "stablelm"])
def test_attention_and_mlp_add_up_to_the_next_layer(tiny, family):
    sites = ("residual", "attention", "mlp")
    cache = interp.capture(tiny(family), text_examples(), tokens="all", site=sites)
    for layer in range(4):
        total = sum(cache.read("1", layer, site=site) for site in sites)
        assert error(total, cache.read("1", layer + 1)) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_the_vision_site_is_the_towers_own_stream(tiny, family):
    model, example = tiny(family), image_examples()[1]
    cache, seen = interp.capture(model, [example], site="vision"), []
    last = model.architecture.blocks(model.loaded(), "tower")[-1]
    with last.register_forward_hook(lambda _, x, y: seen.extend([x[0], y])):
        plain_layers(model, example)
    assert cache.layers == [0, 1, 2, "final"]
    n_patches = len(cache.token_boxes("1"))
    for layer, expected in zip([1, 2], seen, strict=True):
        assert error(cache.read("1", layer), expected.flatten(0, -2)[:n_patches].cpu()) < 1e-4


def test_only_the_needed_tokens_tiles_and_blocks_run(tiny):
    model, image, calls = tiny("idefics3"), noise(384, 384), []
    examples = [interp.Example(str(n), f"Question {n}?", image=image) for n in range(8)]
    module = model.loaded()
    parts = {"block 1": plain_blocks(model)[1], "block 2": plain_blocks(model)[2].mlp}
    parts |= {"head": module.lm_head, "tiles": module.model.connector}
    hooks = [
        part.register_forward_hook(lambda _, x, y, name=name: calls.append((name, y.shape[:2])))
        for name, part in parts.items()
    ]
    cache = interp.capture(model, examples, tokens="image", layers=[2])
    for hook in hooks:
        hook.remove()
    assert sum(shape[0] for name, shape in calls if name == "tiles") == 9
    assert [call for call in calls if call[0] != "tiles"] == [
        ("block 1", (1, cache.table()["position"].max() + 1))
    ]


def test_bos_is_added_once_with_or_without_a_template(tiny):
    for family in ("llama", "llava"):
        encoder = Encoder(tiny(family))
        for example in (interp.Example("a", "Hi"), interp.Example("a", "Hi", chat=False)):
            ids = encoder.encode(example).ids.tolist()
            assert ids.count(encoder.model.tokenizer.bos_token_id) == 1


def test_a_model_that_is_handed_in_is_left_as_it_was(checkpoint):
    folder = checkpoint("qwen3_5_text")
    module = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    before = repr(module), [sorted(vars(part)) for part in module.modules()]
    weights = copy.deepcopy(module.state_dict())
    model = interp.load_model(module)
    cache = interp.capture(model, text_examples())
    assert before == (repr(module), [sorted(vars(part)) for part in module.modules()])
    assert module.training and module.config._attn_implementation == "sdpa"
    torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=0)
    with model.nnsight.trace(**plain_inputs(model, text_examples()[0])):
        own = model.nnsight.model.layers[1].output.save()
    assert error(cache.read("0", 2), own[0, -1:].detach()) < 1e-4
    assert_matches_plain(
        model, text_examples(), interp.capture(interp.load_model(module), text_examples())
    )


def test_device_map_is_passed_on(checkpoint, tiny, tmp_path):
    places = {"model.layers.1": "disk", "lm_head": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {f"model.layers.{layer}": "cpu" for layer in (0, 2, 3)}
    model = interp.load_model(checkpoint("qwen2"), device_map=places)
    assert model.loaded().hf_device_map == places
    assert_matches_plain(tiny("qwen2"), text_examples(), interp.capture(model, text_examples()))


def test_a_hook_that_edits_is_refused(checkpoint):
    model = interp.load_model(checkpoint("qwen2"))
    plain_blocks(model)[0].register_forward_hook(lambda _, x, y: y + 1)
    with pytest.raises(interp.InputError, match="forward hook"):
        interp.capture(model, text_examples())


def test_a_pass_that_runs_out_of_memory_is_split_and_retried(tiny, monkeypatch):
    model, trace, sizes = tiny("qwen3_5_text"), Engine.trace, []

    def small_gpu(self, target, inputs, visit):
        sizes.append(inputs["inputs_embeds"].shape[1])
        if sizes[-1] > 260:
            raise torch.OutOfMemoryError
        return trace(self, target, inputs, visit)

    monkeypatch.setattr(Engine, "trace", small_gpu)
    assert_matches_plain(
        model, text_examples(), interp.capture(model, text_examples(), tokens="all")
    )
    assert sizes[0] > 260
    with pytest.raises(interp.InputError, match="out of memory on a single example"):
        interp.capture(model, ["long " * 100])


def test_bfloat16_is_stored_as_computed_and_read_as_float32(checkpoint, tiny):
    model, examples = interp.load_model(checkpoint("qwen3_5"), dtype="bfloat16"), image_examples()
    cache = interp.capture(model, examples)
    got, exact = cache.read("1", 4), interp.capture(tiny("qwen3_5"), examples).read("1", 4)
    assert got.dtype == torch.float32 and torch.equal(got, got.bfloat16().float())
    assert 1e-4 < (got - exact).norm() / exact.norm() < 0.1


def test_float16_overflow_is_refused_and_never_chosen(checkpoint, tmp_path):
    model = interp.load_model(checkpoint("qwen2"), dtype="float16")
    model.module.save_pretrained(tmp_path / "half")
    model.tokenizer.save_pretrained(tmp_path / "half")
    assert interp.load_model(tmp_path / "half").dtype == torch.float32
    plain_blocks(model)[1].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(interp.InputError, match="not finite in float16"):
        interp.capture(model, text_examples(), out=tmp_path / "run")
    with pytest.raises(interp.CacheError, match="unfinished"):
        interp.open_cache(tmp_path / "run")


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        ({"image": noise(64, 64)}, {}, "reads only text"),
        ({"prompt": "x"}, {"layers": [5]}, r"no layer 5. Choose from 0 to 4, 'final'"),
        ({"prompt": "x"}, {"tokens": "image"}, "has no image"),
        ({"prompt": "x"}, {"tokens": "response"}, "has no response"),
        ({"prompt": "x"}, {"tokens": "subject"}, "no span 'subject'"),
        ({"prompt": "x"}, {"pool": "max"}, "no pool 'max'"),
        ({"prompt": "x"}, {"site": "vision"}, "vision tower"),
        ({"prompt": "x" * 5000}, {}, "takes at most 4,096"),
    ],
)
def test_bad_input_is_named_and_leaves_no_folder(tiny, tmp_path, example, options, message):
    with pytest.raises(interp.InputError, match=message):
        interp.capture(
            tiny("qwen2"), [interp.Example("a", **example)], out=tmp_path / "r", **options
        )
    assert not (tmp_path / "r").exists()
