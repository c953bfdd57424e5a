"""Sparse features, with sparsify's autoencoder and with one that encodes densely."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import interp
from interp.components import features
from tests.reference import error, plain_layers


@pytest.fixture(scope="module")
def examples():
    rng = np.random.default_rng(0)
    return [
        interp.Example(
            n,
            "".join(rng.choice(list("abcdef" + "q" * (n % 2) * 3), 12)),
            chat=False,
            labels={"has_q": n % 2},
        )
        for n in range(60)
    ]


@pytest.fixture(scope="module")
def cache(tiny, examples):
    return interp.capture(tiny("qwen2"), examples, tokens="all", layers=[0, 1])


class Dense:
    """With the interface of SAELens."""

    def __init__(self, weight):
        self.weight = weight

    def encode(self, x):
        return (x @ self.weight.T - 0.4).relu()

    def decode(self, features):
        return features @ self.weight


@pytest.fixture(scope="module", params=["sparsify", "dense"])
def sae(request, cache):
    """Its first features are the letters' embeddings, and that of q is number 6."""
    x, rows = cache.read_layer(0)
    weight = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    weight[:7] = torch.stack([x[(rows["token_text"] == letter).idxmax()] for letter in "abcdefq"])
    weight = torch.nn.functional.normalize(weight, dim=1)
    if request.param == "dense":
        return Dense(weight)
    from sparsify import SparseCoder, SparseCoderConfig

    coder = SparseCoder(64, SparseCoderConfig(num_latents=32, k=2))
    coder.encoder.weight.data = weight.clone()
    coder.W_dec.data = weight.clone()
    return coder


@torch.no_grad()
def dense_features(sae, x):
    if isinstance(sae, Dense):
        return sae.encode(x)
    values, indices, _ = sae.encode(x)
    return torch.zeros(len(x), 32).scatter(1, indices, values)


def weight_of(sae):
    return sae.weight if isinstance(sae, Dense) else sae.W_dec.detach()


def test_tokens_are_encoded_before_pooling_and_the_planted_feature_is_found(
    cache, sae, monkeypatch
):
    monkeypatch.setattr(features, "_CHUNK_ROWS", 100)
    result = interp.features(cache, sae, layer=0, label="has_q", top=2)
    x = cache.vectors(0).view(60, 12, 64)[:, 1:].flatten(0, 1)
    by_token = dense_features(sae, x)
    means = by_token.view(60, 11, 32).mean(1)
    np.testing.assert_allclose(result.activations["feature_6"], means[:, 6], atol=1e-6)
    best = result.table[result.table["class"] == 1].iloc[0]
    held_out = [int(record.id) for record in cache.split(1, 1)[1].examples]
    assert best["feature"] == 6
    assert best["auroc"] == pytest.approx(roc_auc_score(np.array(held_out) % 2, means[held_out, 6]))
    assert result.examples.query("feature == 6")["text"].str.contains("[q]", regex=False).all()
    unexplained = (by_token @ weight_of(sae) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert result.unexplained == pytest.approx(float(unexplained), rel=1e-4) and result.figure.axes
    most_active = interp.features(cache, sae, layer=0, top=3).table["feature"]
    assert most_active.tolist() == by_token.sum(0).topk(3).indices.tolist()


def test_setting_a_feature_keeps_the_error_term(tiny, examples, sae):
    model = tiny("qwen2")

    def change(layer, hidden):
        if layer == 1:
            before = dense_features(sae, hidden.cpu())
            after = before.index_fill(1, torch.tensor(6), 3.0)
            hidden += ((after - before) @ weight_of(sae)).to(hidden)

    edit = interp.edits.set_feature(sae, 6, 3, layer=1)
    example = interp.Example("a", examples[1].prompt)
    got = interp.capture(model, [example], tokens="all", edits=edit).read("a", 4)
    assert error(got, plain_layers(model, example, change)[0][4]) < 1e-4
    capture = partial(interp.capture, model, examples[:2])
    with pytest.raises(interp.InputError, match="no feature 32"):
        capture(edits=interp.edits.set_feature(sae, 32, 1, layer=1))
    with pytest.raises(interp.InputError, match="rows of width 128"):
        capture(edits=interp.edits.set_feature(sae, 0, 1, layer=1, site="neurons"))
    with pytest.raises(interp.InputError, match="pooled before storage"):
        interp.features(capture(tokens="all", pool="mean"), sae, layer=1)


def test_a_wrapped_dictionary_is_known_by_its_weights_and_a_high_feature_by_its_number(
    tiny, tmp_path
):
    def edit(seed):
        inner = Dense(
            torch.randn(4096, 64, generator=torch.Generator().manual_seed(seed)).bfloat16()
        )
        wrapper = SimpleNamespace(encode=inner.encode, decode=inner.decode, inner=inner)
        return interp.edits.set_feature(wrapper, 3001, 900, layer=1), inner.weight[3001].float()

    capture = partial(interp.capture, tiny("qwen2"), ["Hi"], layers=1)
    change = capture(edits=edit(0)[0], out=tmp_path).vectors(1) - capture().vectors(1)
    assert torch.cosine_similarity(change[0], edit(0)[1], dim=0) > 0.99
    with pytest.raises(interp.CacheError, match="differs in its edits"):
        capture(edits=edit(1)[0], out=tmp_path)
