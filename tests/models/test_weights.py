"""A model counts as its checkpoint for exactly as long as it equals it."""

import shutil

import pytest
import torch

import interp
from interp.models import weights
from tests import checkpoints
from tests.reference import MANY, error, plain_layers


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_neox", "qwen3_5", "llava", "gemma3"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_looking_at_the_module_hashes_nothing_and_keeps_the_identity(
    checkpoint, family, dtype, monkeypatch
):
    model = interp.load_model(checkpoint(family), dtype=dtype)
    before = model.weights_id()
    with monkeypatch.context() as patch:
        patch.setattr(weights, "_tensors", lambda _: pytest.fail("The tensors were read."))
        module = model.module
    assert model.weights_id() == before
    values = list(module.parameters())[-2].data.view(-1)
    original = values[-1].clone()
    values[-1] += 1
    assert model.weights_id() != before
    values[-1] = original
    assert model.weights_id() == before


def test_a_real_checkpoint_of_the_base_model_alone_is_recognised():
    model = interp.load_model("openai-community/gpt2")
    before = model.weights_id()
    head = model.module.lm_head
    assert model.weights_id() == before
    head.weight = torch.nn.Parameter(head.weight + 1)  # no longer tied
    assert model.weights_id() != before


def test_changed_weights_do_not_pass_for_the_old_ones_when_saved_over_them(checkpoint, tmp_path):
    model = interp.load_model(shutil.copytree(checkpoint("qwen2"), tmp_path / "model"))
    before = model.weights_id()
    norm = model.module.model.norm
    norm.weight = torch.nn.Parameter(norm.weight + 1)
    model.module.save_pretrained(tmp_path / "new")
    (tmp_path / "new/model.safetensors").replace(tmp_path / "model/model.safetensors")
    assert model.weights_id() != before


def test_switching_an_adapter_off_changes_the_identity_and_the_numbers(checkpoint):
    class Adapter(torch.nn.Module):
        adapter_layer_names, active_adapters, disable_adapters = (), ("a",), False

        def forward(self, x):
            return x * (1 if self.disable_adapters else 2)

    model = interp.load_model(checkpoint("qwen2"))
    model.module.model.layers[0].mlp.act_fn = adapter = Adapter()
    on = interp.capture(model, MANY[:1])
    adapter.disable_adapters = True
    off = interp.capture(model, MANY[:1])
    assert on.settings != off.settings and error(on.vectors(1), off.vectors(1)) > 0.01


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: setattr(inner.layers[0].mlp, "act_fn", torch.nn.ReLU()),
        lambda inner: setattr(inner.layers[0].mlp, "forward", lambda x: x),
        lambda inner: setattr(inner.layers[0].self_attn, "scaling", 2.0),
        lambda inner: inner.rotary_emb.inv_freq.mul_(3),
    ],
)
def test_a_change_to_no_saved_tensor_changes_the_identity_and_the_rows(checkpoint, change):
    model = interp.load_model(checkpoint("qwen2"))
    before = interp.capture(model, MANY[:1])
    change(model.module.model)
    after = interp.capture(model, MANY[:1])
    assert before.settings["weights"] != after.settings["weights"]
    expected = plain_layers(model, interp.Example("0", MANY[0]))[0][4][-1:]
    assert error(after.vectors(4), expected) < 1e-4 < 0.01 < error(before.vectors(4), expected)


def test_tracing_the_model_yourself_keeps_its_identity(checkpoint):
    model = interp.load_model(checkpoint("qwen2"))
    before = model.weights_id()
    with model.nnsight.trace(torch.tensor([[1, 2]]), output_hidden_states=True):
        model.nnsight.model.layers[1].output.save()
    assert model.weights_id() == before


def test_a_checkpoint_written_in_place_cannot_change_rows_under_one_identity(checkpoint, tmp_path):
    model = interp.load_model(shutil.copytree(checkpoint("qwen2"), tmp_path / "model"))
    before = interp.capture(model, MANY[:1])
    other = checkpoints.write("qwen2", tmp_path / "other", seed=1)
    shutil.copyfile(other / "model.safetensors", tmp_path / "model/model.safetensors")
    assert model.weights_id() != before.settings["weights"]
