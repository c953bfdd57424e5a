"""Models as they are distributed: an adapter alone, without a head, and quantised."""

import json

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load, save_file

import interp
from tests import checkpoints
from tests.conformance.building import build
from tests.reference import error

IDS = list(range(40, 60))
EXAMPLES = [interp.Example("a", token_ids=IDS), interp.Example("b", token_ids=IDS[:-3] + [9] * 5)]


def final_rows(model):
    return interp.capture(model, EXAMPLES, tokens="all", layers="final").read("a", "final")


@torch.no_grad()
def own_rows(module):
    return module(torch.tensor([IDS]), output_hidden_states=True).hidden_states[-1][0].float()


def save_adapter(base, folder, seed):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    get_peft_model(tf.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def test_an_adapter_alone_is_loaded_onto_the_model_that_it_names(checkpoint, tiny, tmp_path):
    base = checkpoint("llama")
    first, second = (save_adapter(base, tmp_path / str(seed), seed) for seed in range(2))
    model = interp.load_model(first, device="cpu")
    own = own_rows(PeftModel.from_pretrained(tf.AutoModelForCausalLM.from_pretrained(base), first))
    assert error(final_rows(model), own) < 1e-4 < error(final_rows(tiny("llama")), own)
    ids = [m.weights_id() for m in (model, interp.load_model(second), tiny("llama"))]
    assert len(set(ids)) == 3 and interp.load_model(first).weights_id() == ids[0]
    assert model.why_plain is None
    interp.capture(model, EXAMPLES, out=tmp_path / "run")
    interp.lens_analysis(model, EXAMPLES[0]).save(tmp_path / "run/lens")
    assert "has changed since" not in interp.make_report(tmp_path / "run").html


def test_an_adapter_of_a_vision_model_brings_its_own_template(checkpoint, tmp_path):
    base = checkpoint("llava")
    module = tf.AutoModelForImageTextToText.from_pretrained(base)
    get_peft_model(module, LoraConfig(r=2, target_modules=["up_proj"])).save_pretrained(tmp_path)
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template += "Mine:"
    tokenizer.save_pretrained(tmp_path)
    table = interp.capture(interp.load_model(tmp_path), ["Hi"], tokens="-5:").table()
    assert "".join(table["token_text"]) == "Mine:"


def test_an_adapter_that_does_not_fit_is_never_left_out(checkpoint, tmp_path):
    file = save_adapter(checkpoint("llama"), tmp_path, 0) / "adapter_model.safetensors"
    save_file(
        {name.replace("layers", "blocks"): x for name, x in load(file.read_bytes()).items()}, file
    )
    with pytest.raises(interp.InputError, match="does not fit"):
        interp.load_model(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(tmp_path / "gone")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(interp.InputError, match="gone"):
        interp.load_model(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "gpt_neox", "bloom"])
def test_a_model_without_its_head_is_captured_and_gives_no_logits(tmp_path, model_type):
    module = build(model_type).base_model
    module.config.tie_word_embeddings = False
    tokenizer = checkpoints.make_tokenizer()
    for part in (module, tokenizer):
        part.save_pretrained(tmp_path)
    for model in (interp.load_model(module, processor=tokenizer), interp.load_model(tmp_path)):
        assert error(final_rows(model), own_rows(module)) < 1e-4
        with pytest.raises(interp.InputError, match="no vocabulary head"):
            interp.answer_logprobs(model, ["Hi"], ["a", "b"])


def test_a_projection_after_the_last_block_gives_final_its_own_width():
    config = build("opt").config
    config.word_embed_proj_dim, config.do_layer_norm_before = 32, False
    module = tf.AutoModelForCausalLM.from_config(config).eval()
    model = interp.load_model(module, processor=checkpoints.make_tokenizer())
    cache = interp.capture(model, EXAMPLES, tokens="all")
    assert (cache.shape_at(4), cache.shape_at("final")) == ((64,), (32,))
    own = module(torch.tensor([IDS])).logits[0, -1].softmax(-1).max().item()
    assert interp.logit_lens(model, EXAMPLES[0], layers=4)["probability"][0] == pytest.approx(
        own, abs=1e-5
    )


def quantise(method, source, folder):
    pytest.importorskip(method.partition(":")[0])
    if method == "compressed_tensors":
        from compressed_tensors import ModelCompressor, quantization

        module = tf.AutoModelForCausalLM.from_pretrained(source)
        groups = {"all": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}}
        config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        quantization.apply_quantization_config(module, config)
        for part in module.modules():
            if hasattr(part, "weight_scale"):
                part.weight_scale.data.copy_(part.weight.abs().amax(1, keepdim=True) / 127)
        compressor = ModelCompressor.from_pretrained_model(module)
        compressor.compress_model(module)
        module.save_pretrained(folder)
        compressor.update_config(folder)
    else:
        if method == "torchao":
            from torchao.quantization import Int8WeightOnlyConfig

            config = tf.TorchAoConfig(Int8WeightOnlyConfig(version=2))
        else:
            config = tf.BitsAndBytesConfig(**{f"load_in_{method[-1]}bit": True})
        module = tf.AutoModelForCausalLM.from_pretrained(source, quantization_config=config)
        module.save_pretrained(folder)
    tf.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "method", ["bitsandbytes:4", "bitsandbytes:8", "compressed_tensors", "torchao"]
)
def test_quantised_weights_are_run_and_told_apart(checkpoint, tmp_path, method):
    other = checkpoints.write("llama", tmp_path / "other", seed=1)
    folders = [
        quantise(method, s, tmp_path / str(n)) for n, s in enumerate([checkpoint("llama"), other])
    ]
    modules = [
        tf.AutoModelForCausalLM.from_pretrained(f, dtype="float32") for f in [*folders, folders[0]]
    ]
    model = interp.load_model(folders[0], dtype="float32", device="cpu")
    assert error(final_rows(model), own_rows(modules[0])) < 1e-4
    first, second, again = (interp.load_model(module) for module in modules)
    before = again.weights_id()
    assert error(final_rows(again), own_rows(modules[0])) < 1e-4
    assert before == again.weights_id() == first.weights_id() != second.weights_id()
    assert interp.generate(model, ["Hi"], max_new_tokens=2)[0].reply.token_ids
