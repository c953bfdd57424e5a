"""Encoders of text and of images against plain transformers, tiny and real."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers as tf
from einops import rearrange
from peft import LoraConfig, get_peft_model
from tokenizers import processors

import interp
from interp import edits
from interp.geometry import grid_boxes
from tests.checkpoints import VIT, make_tokenizer
from tests.encoding.test_geometry import coded
from tests.reference import DEVICE, error, noise

SIZES = {**VIT, "num_hidden_layers": 3}
TEXT = {**SIZES, "vocab_size": 262, "max_position_embeddings": 40, "pad_token_id": 256}
IMAGE = {**SIZES, "image_size": 48, "patch_size": 8}
SQUARE = {"size": {"height": 48, "width": 48}}
CROP = {"size": {"shortest_edge": 56}, "crop_size": {"height": 48, "width": 48}}
MODELS = {
    "bert": (TEXT, None),
    "roberta": (TEXT | {"pad_token_id": 1}, None),
    "electra": (TEXT, None),
    "mpnet": (TEXT | {"pad_token_id": 1}, None),
    "deberta-v2": (TEXT, None),
    "convbert": (TEXT | {"embedding_size": 32}, None),
    "nystromformer": (TEXT, None),
    "distilbert": ({**TEXT, "hidden_dim": 64}, None),
    "modernbert": ({**TEXT, "local_attention": 8}, None),
    "vit": (IMAGE, tf.ViTImageProcessorPil(**SQUARE)),
    "dinov2": (IMAGE, tf.BitImageProcessorPil(**CROP)),
    "dinov2_with_registers": (IMAGE, tf.BitImageProcessorPil(**CROP)),
    "clip": ({"text_config": TEXT, "vision_config": IMAGE}, tf.CLIPImageProcessorPil(**CROP)),
    "siglip": ({"text_config": TEXT, "vision_config": IMAGE}, tf.SiglipImageProcessorPil(**SQUARE)),
}
OF_TEXT = [name for name, (_, resizer) in MODELS.items() if not resizer] + [
    "clip/text",
    "siglip/text",
]
OF_IMAGES = ["vit", "dinov2", "dinov2_with_registers", "clip/vision", "siglip/vision"]
TEXTS = ["The cat sat.", "The cat sat on the mat.", "No."]
PHOTOS = [interp.Example(n, image=noise(60 + 20 * n, 70, n)) for n in range(3)]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    @cache
    def load(name):
        kind, _, tower = name.partition("/")
        settings, resizer = MODELS[kind]
        folder = tmp_path_factory.mktemp(kind)
        torch.manual_seed(0)
        module = tf.AutoModel.from_config(tf.AutoConfig.for_model(kind, **settings))
        for weight in module.parameters():
            weight.data.add_(0.1 * torch.randn_like(weight))
        module.save_pretrained(folder)
        tokenizer = make_tokenizer(["[CLS]", "[SEP]"])
        tokenizer.cls_token = "[CLS]"
        tokenizer.backend_tokenizer.post_processor = processors.BertProcessing(
            ("[SEP]", 261), ("[CLS]", 260)
        )
        for part in filter(None, [tokenizer, resizer]):
            part.save_pretrained(folder)
        return interp.load_model(folder, tower=tower or None, device=DEVICE)

    return load


@torch.no_grad()
def own_output(model, example, **options):
    if model.sees:
        resizer = tf.AutoImageProcessor.from_pretrained(model.name, backend="pil")
        inputs = resizer(example.image, return_tensors="pt")
    else:
        padding = {"padding": "max_length", "max_length": 40} if "siglip" in model.name else {}
        tokenizer = tf.AutoTokenizer.from_pretrained(model.name)
        inputs = tokenizer(
            example.prompt, return_tensors="pt", return_attention_mask=False, **padding
        )
    module = tf.AutoModel.from_pretrained(model.name, attn_implementation="eager")
    module = getattr(module, f"{model.recipe.tower}_model", module)
    return module(**inputs, output_hidden_states=True, **options)


def assert_layers_match(model, examples):
    cache = interp.capture(model, examples, tokens="all")
    for example in examples:
        output = own_output(model, example)
        # Some models put the normed state in the last place of their hidden states.
        expected = {**dict(enumerate(output.hidden_states[:-1])), "final": output.last_hidden_state}
        assert max(error(cache.read(example.id, k), x[0]) for k, x in expected.items()) < 1e-4


def examples_for(model):
    return PHOTOS if model.sees else interp.read_examples(TEXTS)


@pytest.mark.parametrize("name", [*OF_TEXT, *OF_IMAGES])
def test_layers_heads_and_patterns_equal_plain_transformers(encoder, name):
    model = encoder(name)
    examples = examples_for(model)
    assert_layers_match(model, examples)
    if name in ("convbert", "nystromformer"):  # padding would change their rows
        return
    cache = interp.capture(model, examples, site=["heads", "neurons"], layers=1)
    assert cache.at("heads").shape_at(1) == (2, 16)
    if name in ("mpnet", "deberta-v2"):
        with pytest.raises(interp.InputError, match="softmax attention"):
            interp.attention(model, examples[0])
        return
    cache = interp.capture(model, examples, site="pattern", tokens="all")
    for example in examples:
        own = own_output(model, example, output_attentions=True).attentions[1][0]
        assert error(cache.attention(example.id, 1), own.transpose(0, 1)) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-uncased", "google/vit-base-patch16-224", "facebook/dinov2-small"],
)
def test_real_encoders_equal_plain_transformers(name):
    model = interp.load_model(name, dtype="float32")
    assert_layers_match(model, examples_for(model)[:2])


@pytest.mark.parametrize("size", [(48, 48), (200, 120), (90, 301)])
@pytest.mark.parametrize("name", OF_IMAGES)
def test_a_patchs_box_follows_the_resize_and_the_crop(encoder, name, size):
    model = encoder(name)
    table = interp.capture(model, [interp.Example("a", image=coded(*size))], layers=0).table()
    resizer = model.processor.image_processor
    pixels = resizer(coded(*size), do_normalize=False, return_tensors="pt")["pixel_values"][0, :2]
    seen = rearrange(pixels, "c (r p) (k q) -> (r k) c (p q)", p=8, q=8).mean(2) * torch.tensor(
        size
    )
    centres = (table[["x0", "y0"]].to_numpy() + table[["x1", "y1"]].to_numpy()) / 2
    assert np.abs(seen.numpy() - centres).max() < max(size) / 255


def test_class_tokens_and_registers_have_no_boxes_and_can_be_chosen(encoder):
    model = encoder("dinov2_with_registers")
    own = own_output(model, PHOTOS[0]).last_hidden_state[0]
    for tokens, rows in (("class", own[:1]), ("registers", own[1:5]), ("image", own[5:])):
        cache = interp.capture(model, PHOTOS[:1], tokens=tokens)
        assert error(cache.vectors("final"), rows) < 1e-4
        assert cache.table()["x0"].isna().all() == (tokens != "image")
    assert interp.capture(encoder("bert"), TEXTS).table()["token_text"].tolist() == ["[CLS]"] * 3
    with pytest.raises(interp.InputError, match="no such token"):
        interp.capture(encoder("siglip/vision"), PHOTOS, tokens="class")


def test_texts_that_begin_alike_share_no_rows(encoder):
    cache = interp.capture(encoder("bert"), TEXTS[:2], tokens=[0, 1], layers=2)
    assert error(cache.read("0", 2), cache.read("1", 2)) > 1e-3
    assert len(set(cache.row_ids())) == 4


def test_an_edit_of_a_region_reaches_the_class_token(encoder):
    model = encoder("vit")
    example = interp.Example("a", image=noise(48, 48), regions=[(0, 40, 16, 48)])
    cache = interp.capture(model, [example], tokens="class", edits=edits.ablate(layer=1, regions=0))

    def zero(_, inputs):
        inputs[0][:, 31:33] = 0

    pixels = model.processor.image_processor(example.image, return_tensors="pt").to(model.device)
    with torch.no_grad(), model.loaded().layers[1].register_forward_pre_hook(zero):
        own = model.loaded()(**pixels).last_hidden_state[0, :1].cpu()
    assert error(cache.vectors("final"), own) < 1e-4


@pytest.mark.parametrize("name", ["bert", "dinov2"])
def test_probes_and_early_exit_work_as_on_a_decoder(encoder, name):
    model = encoder(name)
    examples = []
    for n in range(200):
        image = (
            noise(48, 48, n).point(lambda v, n=n: v // (1 + 7 * (n % 2))) if model.sees else None
        )
        text = f"{n} " + "ab"[n % 2] * 20
        examples.append(interp.Example(n, text, image=image, labels={"odd": n % 2}))
    cache = interp.capture(model, examples, tokens="class", layers=[1, 2, 3])
    probes = interp.fit_probes(cache.select([str(n) for n in range(100)]), "odd", baselines=False)
    policy = interp.certify_gate(probes, cache.select([str(n) for n in range(100, 200)]), risk=0.1)
    predicted = interp.Predictor(model, policy)(examples[:6])
    assert predicted["prediction"].tolist() == [0, 1] * 3 and predicted["layer"].max() < 3


def test_two_models_are_compared_on_the_same_regions(encoder, tiny):
    boxes = grid_boxes(3, 3, box=(16, 16, 80, 80))
    examples = [interp.Example(n, "What?", image=noise(96, 96, n), regions=boxes) for n in range(8)]
    dino = interp.capture(encoder("dinov2"), examples, layers=[0])
    tower = interp.capture(tiny("idefics3"), examples, site="vision", layers=[0])
    assert interp.alignment(dino, dino).table["value"].iloc[0] == pytest.approx(1, abs=1e-4)
    assert interp.alignment(dino, tower).table["value"].iloc[0] < 0.99


@pytest.mark.parametrize("name", ["bert", "vit"])
@pytest.mark.parametrize(
    "call",
    [
        lambda model, examples: interp.generate(model, examples),
        lambda model, examples: interp.logit_lens(model, examples[0]),
        lambda model, examples: interp.token_logprobs(model, examples),
        lambda model, examples: interp.answer_logprobs(model, examples, ["a", "b"]),
        lambda model, examples: interp.logit_difference(model, examples, ["a", "b"]),
        lambda model, examples: interp.ablation_sweep(model, examples, metric="kl"),
    ],
)
def test_what_needs_a_vocabulary_says_so(encoder, name, call):
    with pytest.raises(interp.InputError, match="vocabulary head"):
        call(encoder(name), examples_for(encoder(name)))


def test_a_model_with_two_towers_asks_which_and_tells_them_apart(encoder):
    text = encoder("clip/text")
    with pytest.raises(interp.InputError, match="tower='vision' or tower='text'"):
        interp.load_model(text.name)
    assert interp.load_model(text.name, tower="vision").weights_id() != text.weights_id()
    with pytest.raises(interp.InputError, match="reads exactly one"):
        interp.capture(encoder("vit"), TEXTS)


def test_a_fine_tuned_classifier_gives_the_states_of_its_encoder(encoder, recwarn):
    base = encoder("bert")
    classifier = tf.AutoModelForSequenceClassification.from_pretrained(base.name)
    tuned = get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", r=2))  # it starts at zero
    ours, own = (interp.capture(m, TEXTS) for m in (interp.load_model(tuned), base))
    assert error(ours.vectors("final"), own.vectors("final")) < 1e-5
    assert not [warning for warning in recwarn if "E_output" in str(warning.message)]
