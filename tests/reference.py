"""Independent answers from plain transformers, one example at a time."""

import os

import numpy as np
import torch
from PIL import Image

import interp

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEVICE = os.environ.get("INTERP_TEST_DEVICE", "cpu")
INSTRUCTIONS = "Read the following carefully, think it over, and then answer in a few words. "
MANY = [f"Prompt number {n * 7919}, " * (1 + n % 5) for n in range(120)]
torch.backends.cudnn.allow_tf32 = False


def plain_inputs(model, example):
    if not model.sees and not model.tokenizer.chat_template:
        return model.tokenizer(example.prompt, return_tensors="pt").to(model.device)
    if model.config.model_type == "paligemma":
        text = "<image>" * len(example.images) + example.prompt
        inputs = model.processor(example.images, text, return_tensors="pt").to(model.device)
        del inputs["labels"]
        return inputs
    turns = example.turns
    if not model.sees:
        turns = [{**turn, "content": turn["content"][0]["text"]} for turn in turns]
    return model.processor.apply_chat_template(
        turns,
        add_generation_prompt=turns[-1]["role"] != "assistant",
        enable_thinking=False,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)


def plain_blocks(model):
    stacks = model.loaded().get_decoder().modules()
    return next(m for m in stacks if isinstance(m, torch.nn.ModuleList))


@torch.no_grad()
def plain_layers(model, example, change=None):
    """Every layer as [token, d], and the logits. `change(layer, hidden)` edits in place."""
    blocks, found, handles = plain_blocks(model), {}, []

    def keep(layer, value):
        value = value if isinstance(value, torch.Tensor) else value[0]
        if change:
            change(layer, value[0])
        found[layer] = value[0].float().cpu().clone()

    for layer, block in enumerate(blocks):
        handles.append(block.register_forward_pre_hook(lambda _, x, k=layer: keep(k, x)))
    handles.append(blocks[-1].register_forward_hook(lambda _, x, y: keep(len(blocks), y)))
    try:
        output = model.loaded()(**plain_inputs(model, example), output_hidden_states=True)
    finally:
        for handle in handles:
            handle.remove()
    return {**found, "final": output.hidden_states[-1][0].float().cpu()}, output.logits[0].cpu()


@torch.no_grad()
def plain_logprobs(model, example, new_ids=(), layer=None, change=None):
    """The ids of the prompt and of `new_ids` after it, and log-probabilities [token, vocabulary].

    `change(hidden)` edits the stream before one block in place.
    """
    inputs = dict(plain_inputs(model, example))
    new = torch.tensor([new_ids], dtype=torch.int64, device=model.device)
    for name in inputs:
        if name.endswith(("input_ids", "token_type_ids")) or name == "attention_mask":
            filler = {"input_ids": new, "attention_mask": torch.ones_like(new)}.get(name, 0 * new)
            inputs[name] = torch.cat([inputs[name], filler], 1)

    def hook(_, args):
        if change:
            change(args[0][0])

    with plain_blocks(model)[layer or 0].register_forward_pre_hook(hook):
        logits = model.loaded()(**inputs).logits[0]
    return inputs["input_ids"][0].cpu(), logits.double().log_softmax(-1).cpu()


def plain_answer(model, example, answer_ids, layer=None, change=None):
    """The summed log-probability of an answer."""
    _, logprobs = plain_logprobs(model, example, answer_ids, layer, change)
    return float(
        logprobs[-len(answer_ids) - 1 : -1][range(len(answer_ids)), list(answer_ids)].sum()
    )


def error(got, expected):
    """The worst relative error of any row."""
    assert got.shape == expected.shape
    return float(((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)).max())


def assert_matches_plain(model, examples, *caches):
    for example in examples:
        expected, _ = plain_layers(model, example)
        ids = plain_inputs(model, example)["input_ids"][0].cpu()
        for cache in caches:
            rows = cache.select([example.id]).table()
            at = rows["position"].tolist()
            assert rows["token_id"].tolist() == ids[at].tolist()
            if cache.settings["tokens"] in ("all", "last"):
                assert (
                    at == list(range(len(ids)))[-1 if cache.settings["tokens"] == "last" else 0 :]
                )
            for layer in cache.layers:
                assert error(cache.read(example.id, layer), expected[layer][at]) < 1e-4, layer


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)


def text_examples():
    """Prefixes that nest, a prompt that is a prefix of another, a repeat, and a stranger."""
    long = "The first of several long and winding questions about the weather is this one: "
    endings = [long + "rain?", long + "rain? Or snow, or hail, or sleet?", long + "sun?", "Why?"]
    prompts = [INSTRUCTIONS + ending for ending in [*endings, endings[0]]] + ["x", "z y " * 40]
    return [interp.Example(str(index), prompt) for index, prompt in enumerate(prompts)]


def image_examples():
    """Images in the order A, B, A, of two sizes, with several questions, and two in one turn."""
    a, b = noise(320, 256, 1), noise(200, 392, 2)
    asked = [(a, "What is this?"), (b, "What is this?"), (a, "Is there a cat in it, or a dog?")]
    asked.append((noise(320, 256, 3), "What is this?"))
    examples = [
        interp.Example(str(index), prompt, image=image, system=INSTRUCTIONS)
        for index, (image, prompt) in enumerate(asked)
    ]
    content = [
        {"type": "text", "text": "Compare"},
        {"type": "image", "image": b},
        {"type": "text", "text": "with"},
        {"type": "image", "image": a},
    ]
    return [*examples, interp.Example("two", messages=[{"role": "user", "content": content}])]


def files(folder):
    """The content of each file in a cache, apart from its locks."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if ".interp" not in path.parts}


def assert_same_cache(got, expected):
    assert [record.id for record in got.examples] == [record.id for record in expected.examples]
    assert got.settings["layers"] == expected.settings["layers"]
    for site in expected.sites:
        assert got.at(site).table().equals(expected.at(site).table())
        for layer in expected.at(site).layers:
            assert error(got.at(site).vectors(layer), expected.at(site).vectors(layer)) < 1e-4
