"""One architecture against its own forward pass: layers, sites, logits, a sweep and an edited reply."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import torch

import interp
from interp.models import architecture
from interp.tracing import attention_plan, run
from interp.tracing.engines import checked_engine
from tests import checkpoints
from tests.conformance.building import build
from tests.reference import error

_PREFIX = list(range(40, 54))
PROMPTS = [
    [*_PREFIX, 60, 61, 62, 63, 64],
    [*_PREFIX, 70, 71, 72, 73, 74],
    _PREFIX[:9] + [80] * 3,
    [90, 91],
]
EXAMPLES = [interp.Example(n, token_ids=ids) for n, ids in enumerate(PROMPTS)]
SITES = ["attention", "mlp", "heads", "neurons", "router", "pattern"]
_TOKENIZER = checkpoints.make_tokenizer()


@dataclass(frozen=True)
class Outcome:
    path: str
    """One of "tree", "plain", "refused" and "not built"."""
    reason: str = ""
    sites: tuple[str, ...] = ()


def outcome(model_type):
    """It raises whatever the plain path gets wrong, or fails on without a word of its own."""
    try:
        module = build(model_type)
    except Exception:
        return Outcome("not built")
    load = partial(interp.load_model, module, processor=_TOKENIZER)
    small_trunks = mock.patch.multiple(attention_plan, MIN_TRUNK=4, MIN_TRUNK_SCORES=1)
    with mock.patch.object(run, "tokens_per_pass", lambda model: 16), small_trunks:
        try:
            with mock.patch.object(architecture, "TREE_DECODERS", {model_type}):
                model = load()
                checked_engine(model)
            if not (reason := model.why_plain):
                try:
                    return Outcome("tree", sites=compare(model))
                except Exception as failure:
                    reason = f"differs on the tree: {failure!r:.200}"
            model = load()
            model.architecture = replace(model.architecture, why_plain=reason)
            return Outcome("plain", reason, compare(model))
        except interp.InputError as refusal:
            return Outcome("refused", str(refusal))


@torch.no_grad()
def own_pass(model, ids, change=None, paths=()):
    """The stream at each layer, the values at `paths`, and the logits. `change` is of layer 2."""
    blocks = model.architecture.blocks(model.loaded())
    seen = {}

    def before(key, _, inputs, named):
        value = (*inputs, *named.values())[0]
        if key == 2 and change:
            change(value[0])
        seen.setdefault(key, value.reshape(len(ids), -1).clone())

    def after(key, _, inputs, output):
        value = output if isinstance(output, torch.Tensor) else output[0]
        seen.setdefault(key, value.reshape(len(ids), -1).clone())

    with ExitStack() as hooks:
        for key, module, side in [
            *((k, b, "input") for k, b in enumerate(blocks)),
            (len(blocks), blocks[-1], "output"),
            *paths,
        ]:
            if side == "input":
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(before, key), with_kwargs=True)
                )
            else:
                hooks.enter_context(module.register_forward_hook(partial(after, key)))
        seen["logits"] = model.loaded()(input_ids=torch.tensor([ids]), use_cache=False).logits[0]
    return seen


def compare(model):
    """Returns the sites that it has."""
    sites = [site for site in SITES if _has(model, site)]
    cache = interp.capture(model, EXAMPLES, tokens="all", site=["residual", *sites], progress=False)
    blocks = model.architecture.blocks(model.loaded())
    paths = [
        ((name, k), blocks[k].get_submodule(site.path_in(blocks[k])), site.side)
        for name in set(sites) - {"pattern", "router"}
        for site in [model.architecture.site(name)]
        for k in cache.at(name).layers
    ]
    passes = [own_pass(model, ids, paths=paths) for ids in PROMPTS]
    for key in passes[0].keys() - {"logits"}:
        site, layer = key if isinstance(key, tuple) else ("residual", key)
        expected = torch.cat([seen[key] for seen in passes])
        assert error(cache.at(site).vectors(layer).flatten(1), expected) < 1e-4, key

    expected = [
        seen["logits"][:-1].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        for seen, ids in zip(passes, PROMPTS, strict=True)
    ]
    logprobs = interp.token_logprobs(model, EXAMPLES, progress=False)["logprob"]
    np.testing.assert_allclose(logprobs, torch.cat(expected), atol=2e-4, rtol=1e-5)
    last = model.n_layers if checked_engine(model).check.final_follows_from_the_stream else "final"
    lens = interp.logit_lens(model, EXAMPLES[0], layers=last, top=1)
    assert abs(lens["probability"][0] - passes[0]["logits"][-1].softmax(-1).max()) < 1e-4, "lens"

    logits = own_pass(model, PROMPTS[0], lambda x: x[15].copy_(passes[1][2][15]))["logits"][-1]
    sweep = interp.patching_sweep(model, *EXAMPLES[1::-1], [[7], [8]], layers=2, progress=False)
    assert abs(sweep.table["logit_difference"][15] - (logits[7] - logits[8])) < 2e-4, "sweep"

    vector = torch.linspace(-1, 1, model.d_model) * passes[0][2].std()
    edit = interp.edits.add(vector, layer=2)
    for replied, ids in zip(
        interp.generate(model, EXAMPLES[1:3], max_new_tokens=3, edits=edit, progress=False),
        PROMPTS[1:],
        strict=False,
    ):
        reply = list(replied.reply.token_ids)
        logits = own_pass(model, ids + reply[:-1], lambda x: x.add_(vector))["logits"]
        is_exact = logits[len(ids) - 1 :].argmax(-1).tolist() == reply
        # In a few, transformers' own reply is not that of its pass over the whole text.
        assert is_exact or (model.why_plain and reply == _own_reply(model, ids, vector)), "reply"
    return tuple(sites)


def _own_reply(model, ids, vector):
    def add(_, inputs):
        inputs[0].add_(vector)

    with model.architecture.blocks(model.loaded())[2].register_forward_pre_hook(add):
        output = model.loaded().generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)
    return output[0, len(ids) :].tolist()


def _has(model, site):
    try:
        model.architecture.layers(site)
        checked_engine(model).check.check_site(site)
    except interp.InputError:
        return False
    return True
