"""The indirect-object circuit in real GPT-2, against TransformerLens and Wang et al. (2022)."""

from functools import partial

import pytest
import torch

import interp
from tests.interventions.ioi import pairs

NAMED = {
    (9, 9),
    (9, 6),
    (10, 0),
    (10, 7),
    (11, 10),
    (7, 3),
    (7, 9),
    (8, 6),
    (8, 10),
    (5, 5),
    (6, 9),
    (3, 0),
}


@pytest.fixture(scope="module")
def lens(gpt2):
    from transformer_lens.model_bridge import TransformerBridge

    return Lens(TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu"), gpt2)


class Lens:
    """Two pairs under TransformerLens."""

    @torch.no_grad()
    def __init__(self, bridge, model):
        sources, intos, answers = pairs(2)
        self.bridge = bridge
        self.clean, self.corrupt = (
            torch.tensor(model.tokenizer([e.prompt for e in examples])["input_ids"])
            for examples in (sources, intos)
        )
        self.answers = torch.tensor(model.tokenizer([a + b for a, b in answers])["input_ids"])
        self.source, self.into = (
            bridge.run_with_cache(ids)[1] for ids in (self.clean, self.corrupt)
        )

    @torch.no_grad()
    def difference(self, hooks=()):
        logits = self.bridge.run_with_hooks(self.corrupt, fwd_hooks=list(hooks))[:, -1]
        return -float(logits.gather(1, self.answers).diff().mean())


def put(value, hook, values, heads):
    value = value.clone()
    value[:, :, heads] = values[:, :, heads]
    return value


def z(layer):
    return f"blocks.{layer}.attn.hook_z"


def test_head_patching_matches_transformer_lens(gpt2, lens):
    table = interp.patching_sweep(
        gpt2, *pairs(2), site="heads", layers=[3, 8, 11], heads=[0, 6, 10]
    ).table
    for line in table.itertuples():
        hook = partial(put, values=lens.source[z(line.layer)], heads=[line.head])
        assert line.logit_difference == pytest.approx(
            lens.difference([(z(line.layer), hook)]), abs=1e-3
        )


@pytest.mark.parametrize("via", [None, "queries", "keys", "values"])
def test_path_patching_matches_transformer_lens(gpt2, lens, via):
    receivers = [(8, 6), (9, 9), (9, 6)] if via else []
    sweep = interp.path_patching_sweep(
        gpt2, *pairs(2), receivers=receivers, via=via or "queries", layers=[5, 8], heads=[5, 10]
    )
    for line in sweep.table.itertuples():
        hooks = [(z(k), partial(put, values=lens.into[z(k)], heads=slice(None))) for k in range(12)]
        hooks.append(
            (z(line.layer), partial(put, values=lens.source[z(line.layer)], heads=[line.head]))
        )
        if via:
            received = {}
            names = {k: f"blocks.{k}.attn.hook_{via[0]}" for k, _ in receivers}
            keep = lambda value, hook, name: received.update({name: value.clone()})  # noqa: B023, E731
            lens.difference(hooks + [(name, partial(keep, name=name)) for name in names.values()])
            hooks = [
                (names[k], partial(put, values=received[names[k]], heads=[head]))
                for k, head in receivers
                if k > line.layer
            ]
        assert line.logit_difference == pytest.approx(lens.difference(hooks), abs=1e-3)
    assert sweep.table["effect"].abs().max() > 0.01


def test_logit_attribution_matches_transformer_lens(gpt2):
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    sources, _, answers = pairs(2)
    ids = torch.tensor(gpt2.tokenizer([example.prompt for example in sources])["input_ids"])
    right, wrong = torch.tensor(gpt2.tokenizer([a + b for a, b in answers])["input_ids"]).T
    with torch.no_grad():
        _, cache = bridge.run_with_cache(ids)
        heads = cache.stack_head_results(pos_slice=-1)
        mlps = torch.stack([cache[f"blocks.{k}.hook_mlp_out"][:, -1] for k in range(12)])
        expected = cache.logit_attrs(torch.cat([heads, mlps]), right, wrong, pos_slice=-1).mean(1)
    table = interp.logit_attribution(gpt2, sources, answers).table
    ours = [
        value for name in ("head", "mlp") for value in table[table["component"] == name]["effect"]
    ]
    assert ours == pytest.approx(expected.tolist(), abs=1e-3)


def test_attribution_with_its_check_finds_the_heads_that_wang_et_al_name(gpt2):
    sweep = interp.patching_sweep(gpt2, *pairs(30), site="heads", method="attribution")
    largest = sweep.table.loc[sweep.table["effect"].abs().nlargest(14).index]
    assert set(zip(largest["layer"], largest["head"], strict=True)) >= NAMED
    assert "unreliable" not in sweep.note and sweep.figure.axes
