"""Other ways to get the same activations: stock kernels, batched, with no vocabulary head.

Each takes the examples and returns [layer, row, d] on the host for each, in order. All read every
block's output, all sort by length, and none writes to disk.
"""

import copy
from collections import defaultdict
from functools import cache
from itertools import chain
from os.path import commonprefix

import torch
from nnsight import NNsight
from torch.nn.utils.rnn import pad_sequence


@cache
def own_copy(model, peer):
    """Peers instrument the module tree, so each has its own, on the same weights."""
    module = model.loaded()
    shared = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
    return copy.deepcopy(module, shared)


def blocks_of(module):
    return next(m for m in module.get_decoder().modules() if isinstance(m, torch.nn.ModuleList))


def texts_of(model, examples):
    def turns(example):
        flat = [{**turn, "content": turn["content"][-1]["text"]} for turn in example.turns]
        return example.turns if model.sees else flat

    if not examples[0].chat:
        return [example.prompt for example in examples]
    return model.processor.apply_chat_template(
        [*map(turns, examples)], tokenize=False, add_generation_prompt=True, enable_thinking=False
    )


def batches(model, examples, size):
    """(indices, right-padded inputs on the device)"""
    texts, tokenizer = texts_of(model, examples), model.tokenizer
    ids = tokenizer(texts, add_special_tokens=False)["input_ids"]
    order = sorted(
        range(len(texts)),
        key=lambda n: (examples[n].image.size if examples[n].image else (), len(ids[n])),
    )
    for start in range(0, len(order), size):
        own = order[start : start + size]
        options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
        if examples[0].image:
            images = [examples[n].images for n in own]
            inputs = model.processor(
                images, [texts[n] for n in own], add_special_tokens=False, **options
            )
        else:
            inputs = tokenizer.pad({"input_ids": [ids[n] for n in own]}, **options)
        yield own, dict(inputs.to(model.device))


def wanted(model, inputs, tokens):
    mask = inputs["attention_mask"].bool()
    if tokens == "last":
        return mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    if tokens == "all":
        return mask
    visual = inputs["input_ids"] == model.config.image_token_id
    n_thumbnail = 64 * (model.config.model_type == "idefics3")
    return visual & (visual.cumsum(1) <= visual.sum(1, keepdim=True) - n_thumbnail)


def collect(read):
    """A peer, from a function of (model, inputs, row indices) that returns each block's rows."""

    @torch.no_grad()
    def peer(model, examples, tokens, size):
        found = {}
        for own, inputs in batches(model, examples, size):
            mask = wanted(model, inputs, tokens)
            rows = torch.stack(read(model, inputs, mask.nonzero(as_tuple=True))).cpu()
            found.update(zip(own, rows.split(mask.sum(1).tolist(), dim=1), strict=True))
        return [found[n] for n in range(len(examples))]

    return peer


def _hooked(model, inputs, at):
    module, found = own_copy(model, "hooks"), []
    handles = [
        b.register_forward_hook(lambda _, x, y: found.append(y[at])) for b in blocks_of(module)
    ]
    module.base_model(**{"use_cache": False, **inputs})
    for handle in handles:
        handle.remove()
    return found


@cache
def _envoy(model):
    module = own_copy(model, "nnsight").base_model
    path = next(name for name, part in module.named_modules() if part is blocks_of(module))
    return (envoy := NNsight(module)), list(envoy.get(path))


def _traced(model, inputs, at):
    (envoy, blocks), found = _envoy(model), []
    with envoy.trace(**inputs, use_cache=False) as tracer:
        for block in blocks:
            found.append(block.output[at])
        tracer.stop()
    return found


@cache
def bridge(model):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    module = own_copy(model, "lens")
    options = {"hf_config": module.config, "dtype": model.dtype, "device": model.device}
    return build_bridge_from_module(
        module, type(module).__name__, tokenizer=copy.deepcopy(model.tokenizer), **options
    )


def _lensed(model, inputs, at):
    names = [f"blocks.{n}.hook_resid_post" for n in range(model.n_layers)]
    rest = {name: value for name, value in inputs.items() if name != "input_ids"}
    _, cached = bridge(model).run_with_cache(
        inputs["input_ids"], names_filter=names, stop_at_layer=model.n_layers, **rest
    )
    return [cached[name][at] for name in names]


@cache
def _extractor(model):
    from lmprobe.backends import LocalBackend

    backend = LocalBackend(model.name, str(model.device), model.dtype)
    backend._model, backend._tokenizer = own_copy(model, "lmprobe"), copy.deepcopy(model.tokenizer)
    backend._model.lm_head = torch.nn.Identity()
    return backend


def _probed(model, inputs, at):
    if model.sees:
        raise NotImplementedError("it takes no images")
    texts = [
        model.tokenizer.decode(ids[mask.bool()])
        for ids, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]
    values, _ = _extractor(model).extract_batch(texts, list(range(model.n_layers)))
    return values[at].chunk(model.n_layers, dim=-1)


@torch.no_grad()
def with_prefix_caches(model, workload, size):
    """Hooks, and for each task the keys and values of its common prefix, made once."""
    module = own_copy(model, "hooks").base_model
    rows = {}
    for numbers, ids in _by_label(model, workload):
        n_shared = min(len(commonprefix(ids)), min(map(len, ids)) - 1)  # noqa: RUF071
        prefix = torch.tensor([ids[0][:n_shared]], device=model.device)
        of_prefix = module(prefix, use_cache=True).past_key_values
        order = sorted(range(len(ids)), key=lambda n: len(ids[n]))
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            suffixes = [torch.tensor(ids[n][n_shared:]) for n in batch]
            past = copy.deepcopy(of_prefix)
            past.reorder_cache(torch.zeros(len(batch), dtype=torch.int64, device=model.device))
            padded = pad_sequence(suffixes, batch_first=True).to(model.device)
            inputs = {"input_ids": padded, "past_key_values": past, "use_cache": True}
            last = list(range(len(batch))), [len(suffix) - 1 for suffix in suffixes]
            values = torch.stack(_hooked(model, inputs, last)).cpu()
            rows.update(zip((numbers[n] for n in batch), values.split(1, dim=1), strict=True))
    return [rows[n] for n in range(len(rows))]


@torch.no_grad()
def in_one_pass(model, workload, size):
    """Hooks on each whole conversation, read where each cut ends. The template must allow it."""
    rows = {}
    for numbers, ids in _by_label(model, workload):
        inputs = {"input_ids": torch.tensor([max(ids, key=len)], device=model.device)}
        values = torch.stack(_hooked(model, inputs, (0, [len(cut) - 1 for cut in ids]))).cpu()
        rows.update(zip(numbers, values.split(1, dim=1), strict=True))
    return [rows[n] for n in range(len(rows))]


def _by_label(model, workload):
    """The numbers and the token ids of the examples with each value of `shares_by`."""
    texts = texts_of(model, workload.examples)
    ids = model.tokenizer(texts, add_special_tokens=False)["input_ids"]
    by_value = defaultdict(list)
    for number, example in enumerate(workload.examples):
        by_value[example.labels[workload.shares_by]].append(number)
    return [(numbers, [ids[n] for n in numbers]) for numbers in by_value.values()]


PEERS = {
    "hooks": collect(_hooked),
    "nnsight": collect(_traced),
    "TransformerLens": collect(_lensed),
    "lmprobe": collect(_probed),
}
BY_HAND = {"task": with_prefix_caches, "conversation": in_one_pass}
