"""Patching every head of GPT-2, and storing attention patterns."""

import subprocess
import sys
from functools import partial
from itertools import product

import numpy as np
import torch
from nnsight import NNsight

import interp
from benchmarks import peers
from benchmarks.timing import Result, timed
from benchmarks.workloads import shared, unrelated
from tests.interventions.ioi import pairs

N_PAIRS = 30
HEADS = list(product(range(12), range(12)))
_TRANSFORMER_LENS = []


def _tensors(model):
    """The sources' ids, their counterfactuals', and the two answers' of each pair."""
    sources, intos, answers = pairs(N_PAIRS)
    texts = [[e.prompt for e in sources], [e.prompt for e in intos], [a + b for a, b in answers]]
    return [torch.tensor(model.tokenizer(part)["input_ids"], device=model.device) for part in texts]


def _difference(module, final, answers):
    """Without the vocabulary head."""
    return (final[:, -1] * -module.lm_head.weight[answers].diff(dim=1)[:, 0]).sum(-1).mean()


def _transformer_lens(model):
    """With its own function for this sweep, on all the pairs as one batch. It runs only once."""
    if _TRANSFORMER_LENS:
        return _TRANSFORMER_LENS[0]
    from transformer_lens.patching import get_act_patch_attn_head_out_all_pos

    bridge = peers.bridge(model)
    clean, corrupt, answers = _tensors(model)

    def metric(logits):
        return -logits[:, -1].gather(1, answers).diff().mean()

    @torch.no_grad()
    def sweep():
        _, cached = bridge.run_with_cache(
            clean, names_filter=lambda name: "hook_z" in name or "attn.o" in name
        )
        return (
            get_act_patch_attn_head_out_all_pos(bridge, corrupt, cached, metric)
            .flatten()
            .cpu()
            .numpy()
        )

    _TRANSFORMER_LENS.append(timed(sweep))
    return _TRANSFORMER_LENS[0]


@torch.no_grad()
def _hooks(model):
    module = peers.own_copy(model, "hooks")
    clean, corrupt, answers = _tensors(model)
    projections = [block.attn.c_proj for block in module.transformer.h]
    seen = []
    hooks = [p.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for p in projections]
    module.transformer(clean, use_cache=False)
    for hook in hooks:
        hook.remove()

    def put(layer, head, _, inputs):
        columns = slice(64 * head, 64 * head + 64)
        inputs[0][..., columns] = seen[layer][..., columns]

    values = []
    for layer, head in HEADS:
        with projections[layer].register_forward_pre_hook(partial(put, layer, head)):
            final = module.transformer(corrupt, use_cache=False).last_hidden_state
        values.append(float(_difference(module, final, answers)))
    return np.array(values)


def _nnsight_gradients(model):
    module = peers.own_copy(model, "gradients")
    traced = NNsight(module.transformer)
    clean, corrupt, answers = _tensors(model)
    source, into, final = [], [], []
    with torch.no_grad(), traced.trace(clean, use_cache=False):
        for block in traced.h:
            source.append(block.attn.c_proj.input)
    with traced.trace(corrupt, use_cache=False):
        for block in traced.h:
            into.append(block.attn.c_proj.input)
        final.append(traced.ln_f.output)
    gradients = torch.autograd.grad(_difference(module, final[0], answers), into)
    terms = (torch.stack(source) - torch.stack(into).detach()) * torch.stack(gradients)
    return terms.unflatten(-1, (12, 64)).sum((1, 2, 4)).flatten().cpu().numpy()


def _sweep(model, **options):
    sweep = partial(interp.patching_sweep, model, site="heads", progress=False, **options)
    sweep(*pairs(1), layers=11)  # the model's self-check
    return timed(lambda: sweep(*pairs(N_PAIRS)).table)


def exact(model, options):
    ours, table = _sweep(model)
    results = {"TransformerLens": _transformer_lens(model), "hooks": timed(partial(_hooks, model))}
    gap = max(np.abs(table["logit_difference"] - values).max() for _, values in results.values())
    times = {name: seconds for name, (seconds, _) in results.items()}
    return Result(ours, times, [f"largest difference {gap:.0e}"])


def attribution(model, options):
    ours, table = _sweep(model, method="attribution")
    unchecked, _ = _sweep(model, method="attribution", n_exact=0)
    seconds, values = _transformer_lens(model)
    of_gradients, estimates = timed(partial(_nnsight_gradients, model))
    correlation = np.corrcoef(table["logit_difference"], values)[0, 1]
    notes = [
        f"correlation with the exact effects {correlation:.4f}",
        f"without the check {unchecked:.3g} s, and nnsight's gradients {of_gradients:.3g} s",
        f"estimates within {np.abs(table['estimate'] - estimates).max():.0e} of those",
    ]
    return Result(ours, {"TransformerLens": seconds}, notes)


_LONG_CAPTURE = """
import resource, sys, interp
model = interp.load_model(sys.argv[1], dtype="float32")
example = interp.Example("long", token_ids=[n % 9000 + 100 for n in range(8000)])
interp.capture(model, [example], site=sys.argv[2], progress=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def patterns(model, options):
    """The last token's pattern in every head, against its residual stream."""

    def both(examples):
        capture = partial(interp.capture, model, examples, tokens="last", progress=False)
        capture(site="pattern", layers=0)  # the model's self-check
        return [timed(partial(capture, site=site))[0] for site in ("pattern", "residual")]

    ours, residual = both(shared(256).examples)
    on_unrelated = np.divide(*both(unrelated(48).examples))
    command = [sys.executable, "-c", _LONG_CAPTURE, model.name]
    peaks = [
        int(subprocess.check_output([*command, site], stderr=subprocess.DEVNULL))
        for site in ("pattern", "residual")
    ]
    notes = [
        f"on unrelated prompts {on_unrelated:.2f}x the time",
        f"at 8,000 tokens {peaks[0] / peaks[1]:.2f}x the peak memory",
    ]
    return Result(ours, {"our residual capture": residual}, notes)
