"""Models that differ from what their attribute names suggest."""

import pytest
import torch
import transformers as tf

import interp
from interp.tracing.tree_path import TreeRun
from tests import checkpoints
from tests.reference import assert_matches_plain, error, text_examples

IDS = [40, 41, 42, 43, 44]
ROWS = [{"token_ids": IDS}]
MAMBA = {"mamba_d_ssm": 64, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}


def build(family, **settings):
    tokenizer = checkpoints.make_tokenizer()
    settings = checkpoints.text_settings(tokenizer) | settings
    torch.manual_seed(0)
    module = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(family, **settings))
    return module.eval(), tokenizer


def assert_own_logits(module, tokenizer):
    with torch.no_grad():
        logits = module(input_ids=torch.tensor([IDS])).logits[0, -1]
    model = interp.load_model(module, processor=tokenizer)
    difference = interp.logit_difference(model, ROWS, [7, 8]).item()
    assert difference == pytest.approx(float(logits[7] - logits[8]), rel=1e-3)
    lens = interp.logit_lens(model, interp.Example("a", token_ids=IDS), layers="final", top=1)
    assert lens["probability"].item() == pytest.approx(float(logits.softmax(0).max()), rel=1e-3)
    assert interp.generate(model, ROWS, max_new_tokens=1)[0].reply.token_ids[0] == logits.argmax()


def test_logits_that_the_model_scales_are_its_own():
    assert_own_logits(*build("falcon_h1", lm_head_multiplier=0.04, mamba_chunk_size=8, **MAMBA))


def test_lora_on_the_head_is_in_the_logits():
    from peft import LoraConfig, get_peft_model

    module, tokenizer = build("llama", tie_word_embeddings=False)
    config = LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    assert_own_logits(get_peft_model(module, config).eval(), tokenizer)


def test_prompt_tuning_is_refused():
    from peft import PromptTuningConfig, get_peft_model

    module, tokenizer = build("llama")
    tuned = get_peft_model(module, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(interp.InputError, match="prompt-tuning"):
        interp.capture(interp.load_model(tuned.eval(), processor=tokenizer), ROWS)


def test_the_sites_of_glm_add_up():
    module, tokenizer = build("glm4", head_dim=16)
    model = interp.load_model(module, processor=tokenizer)
    cache = interp.capture(model, ROWS, tokens="all", site=["residual", "attention", "mlp"])
    parts = cache.at("attention").vectors(1) + cache.at("mlp").vectors(1)
    assert error(parts, cache.vectors(2) - cache.vectors(1)) < 1e-4


def test_sites_that_do_not_add_up_are_refused():
    module, tokenizer = build("granite", residual_multiplier=0.22)
    model = interp.load_model(module, processor=tokenizer)
    with pytest.raises(interp.InputError, match="do not add up"):
        interp.capture(model, ROWS, site="mlp")
    with pytest.raises(interp.InputError, match="do not add up"):
        interp.capture(model, ROWS, edits=interp.edits.ablate(layer=1, site="attention"))


def test_a_tree_that_is_wrong_is_not_used(checkpoint, monkeypatch):
    run = TreeRun.__iter__

    def wrong(self):
        for finished in run(self):
            for rows in finished.rows.values():
                rows += 1
            yield finished

    monkeypatch.setattr(TreeRun, "__iter__", wrong)
    model = interp.load_model(checkpoint("qwen2"))
    examples = text_examples()
    assert_matches_plain(model, examples, interp.capture(model, examples))


def test_a_model_is_checked_once(checkpoint, monkeypatch):
    model = interp.load_model(checkpoint("qwen2"))
    interp.logit_difference(model, ROWS, [7, 8])
    monkeypatch.setattr(type(model.loaded()), "forward", None)
    assert len(interp.logit_difference(model, ["Hi", "Ho"], [7, 8])) == 2


def test_inference_mode_changes_nothing_and_autocast_is_refused(checkpoint):
    model = interp.load_model(checkpoint("qwen2"), device="cpu")
    expected = interp.capture(model, ["Hello"]).vectors(2)
    block = model.module.model.layers[0]
    with torch.inference_mode():
        with block.register_forward_hook(lambda *_: None):
            torch.testing.assert_close(interp.capture(model, ["Hello"]).vectors(2), expected)
        edits_in_place = block.register_forward_hook(lambda _, x, y: y.add_(1))
        with edits_in_place, pytest.raises(interp.InputError, match="changes activations"):
            interp.capture(model, ["Hello"])
    with torch.autocast("cpu"), pytest.raises(interp.InputError, match="autocast"):
        interp.capture(model, ["Hello"])
