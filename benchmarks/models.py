"""The models that are timed: real small ones, and random ones of the real Qwen sizes."""

import tempfile
from pathlib import Path

import torch
import transformers as tf
from transformers.initialization import no_init_weights

import interp
from interp.models.architecture import architecture_of
from interp.models.processors import load_processor
from tests import checkpoints

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GPT2 = "openai-community/gpt2"


def _sizes(depth, width, mlp, heads, shared_heads, vocabulary):
    return {
        "num_hidden_layers": depth,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": shared_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": True,
    }


def _qwen35(ids):
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = _sizes(32, 2560, 9216, 16, 4, 248_320) | {
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "rope_parameters": rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
    tower |= {"out_hidden_size": 2560, "num_position_embeddings": 2304}
    return tf.Qwen3_5Config(text_config=text, vision_config=tower, tie_word_embeddings=True, **ids)


def _random(auto, config, dtype, device):
    with no_init_weights(), torch.device(device):
        module = auto.from_config(config, dtype=dtype)
    module.tie_weights()
    block = 0.02 * torch.randn(2**22, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    for name, weight in module.named_parameters():
        for part in weight.data.view(-1).split(len(block)):
            part.copy_(
                block[: len(part)] + (weight.ndim == 1 and "norm" in name and "weight" in name)
            )
    return module.eval()


def _qwen_processor(tokenizer):
    """Qwen's image processor and chat format, around SmolLM2's tokenizer."""
    stand_in, _, pixels = checkpoints.qwen_parts()
    tokenizer.add_tokens(checkpoints.QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = stand_in.chat_template
    names = ("vision_start", "vision_end", "image", "video")
    found = tokenizer.convert_tokens_to_ids(checkpoints.QWEN_TOKENS)
    config = _qwen35({f"{name}_token_id": id for name, id in zip(names, found, strict=True)})
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        pixels.pop("image_processor_type")
        tf.Qwen2VLImageProcessorPil(**pixels).save_pretrained(folder)
        processor = load_processor(folder, config, architecture_of(config, watcher=None))
    processor.tokenizer = tokenizer  # TransformerLens reloads a tokenizer from where it came from
    return config, processor


def costless(tokenizer):
    """One block of width 8, which leaves only the host's work."""
    sizes = _sizes(1, 8, 8, 1, 1, len(tokenizer))
    config = tf.LlamaConfig(**sizes, max_position_embeddings=2**16)
    return _as_if_from_files(
        _random(tf.AutoModelForCausalLM, config, torch.float32, "cpu"), tokenizer
    )


def load(name, dtype, device, *, configs=None):
    """`configs` is a folder with the small models' files but not their weights."""

    def source(hub_name):
        return hub_name if configs is None else str(Path(configs, hub_name))

    if name == "costless":
        return costless(tf.AutoTokenizer.from_pretrained(source(SMOLLM)))
    if name.startswith("qwen"):
        processor = tf.AutoTokenizer.from_pretrained(source(SMOLLM))
        if name == "qwen3.5-4b":
            auto, (config, processor) = tf.AutoModelForImageTextToText, _qwen_processor(processor)
        else:
            auto, config = (
                tf.AutoModelForCausalLM,
                tf.Qwen2Config(**_sizes(24, 896, 4864, 14, 2, 151_936)),
            )
        return _as_if_from_files(_random(auto, config, dtype, device), processor)
    place = source({"smollm": SMOLLM, "smolvlm": SMOLVLM, "gpt2": GPT2}[name])
    options = {"size": {"longest_edge": 1024}} if name == "smolvlm" else {}
    seed = None if configs is None else 0
    model = interp.load_model(
        place, dtype=dtype, device=device, processor_options=options, random_seed=seed
    )
    return model if configs is None else _as_if_from_files(model.loaded(), model.processor)


def _as_if_from_files(module, processor):
    """A checkpoint is known by its files' hashes, but a model in memory is hashed each time."""
    model = interp.load_model(module, processor=processor)
    known = model.weights_id()
    model.weights_id = lambda: known
    return model
