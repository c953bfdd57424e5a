"""Tiny random checkpoints of the real architectures, with the real image geometry."""

import json

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
VIT = {**TOWER, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = {"model_type": "siglip_vision_model", **VIT, "patch_size": 14, "vision_use_head": False}
WINDOWED = {
    "head_dim": 16,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
DELTA = {
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
TEXT_FAMILIES = {
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "llama": {},
    "gemma": {"head_dim": 16},
    "gemma3_text": WINDOWED,
    "mistral": {"sliding_window": 24},
    "olmo2": {},
    "smollm3": {},
    "gemma2": WINDOWED,
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 64},
    "qwen3_5_text": DELTA,
}
UNSHARED_FAMILIES = {
    "stablelm": {},
    "bloom": {},
}
VISION_FAMILIES = ["qwen3_5", "qwen3_vl", "qwen2_5_vl", "idefics3", "llava", "gemma3"]
MORE_VISION_FAMILIES = ["qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "smolvlm", "internvl"]
MORE_VISION_FAMILIES += ["llava_next", "llava_onevision", "paligemma", "gemma4"]
if tf.utils.is_torchvision_available():  # their processor needs it
    MORE_VISION_FAMILIES += ["pixtral", "mistral3"]
UNKNOWN_FAMILY = "vipllava"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def template(image, bos=""):
    return (
        bos + "{% for m in messages %}{% set body %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}{% endset %}"
        "{{ '<|im_start|>' + m.role + '\\n' + body | trim + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>' }}"
        "{% if enable_thinking is false %}{{ '</think>' }}{% endif %}{% endif %}"
    )


def make_tokenizer(extra=(), *, image="", bos=False, named=None):
    """One token for each byte. With `bos`, both the template and the tokenizer would add one."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>", *extra]
    vocab = {s: i for i, s in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()) + special)}
    core = Tokenizer(models.BPE(vocab, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    if bos:
        core.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", vocab["<s>"])]
        )
    tokenizer = tf.TokenizersBackend(
        tokenizer_object=core,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        bos_token="<s>" if bos else None,
        extra_special_tokens=named or {},
    )
    tokenizer.chat_template = template(image, "<s>" * bos)
    return tokenizer


def save(auto, config, tokenizer, folder, seed=0):
    torch.manual_seed(seed)
    model = auto.from_config(config)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # Stock weights forget the recurrent state at once and have norms of unit gain,
            # which would hide a wrong prefix state or a norm applied twice.
            if name.endswith("A_log"):
                weight.uniform_(0.005, 0.05).log_()
            elif name.endswith(("norm.weight", "ln_f.weight", "mm_input_projection_weight")):
                weight.add_(0.2 * torch.randn_like(weight))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def text_settings(tokenizer):
    ids = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": 256}
    return {**TEXT, **ids, "vocab_size": len(tokenizer)}


def write(family, folder, seed=0):
    if family not in TEXT_FAMILIES | UNSHARED_FAMILIES:
        make = _MAKERS.get(family, _qwen)
        tokenizer, config, files = make(family)
        save(tf.AutoModelForImageTextToText, config, tokenizer, folder, seed)
        for name, content in zip(("preprocessor", "processor"), files, strict=False):
            (folder / f"{name}_config.json").write_text(json.dumps(content))
        return folder
    tokenizer = make_tokenizer(bos=family in ("llama", "gemma"))
    own = {**TEXT_FAMILIES, **UNSHARED_FAMILIES}[family]
    config = tf.AutoConfig.for_model(family, **{**text_settings(tokenizer), **own})
    save(tf.AutoModelForCausalLM, config, tokenizer, folder, seed)
    return folder


def qwen_parts(patch=16):
    tokenizer = make_tokenizer(QWEN_TOKENS, image="<|vision_start|><|image_pad|><|vision_end|>")
    names = ["vision_start", "vision_end", "image", "video"]
    found = tokenizer.convert_tokens_to_ids(QWEN_TOKENS)
    pixels = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    }
    return tokenizer, {f"{n}_token_id": i for n, i in zip(names, found, strict=True)}, pixels


def _qwen(family):
    older = family.startswith("qwen2")
    tokenizer, ids, pixels = qwen_parts(14 if older else 16)
    text = {**text_settings(tokenizer), "rope_parameters": dict(MROPE)}
    tower = {**TOWER, "depth": 2, "num_heads": 2, "out_hidden_size": 64}
    if family.startswith("qwen3_5"):
        text |= {**DELTA, "rope_parameters": {**MROPE, "partial_rotary_factor": 0.25}}
    if family.endswith("moe"):
        text |= EXPERTS | {"shared_expert_intermediate_size": 32}
    if family.startswith("qwen3_vl"):
        text["head_dim"], tower["deepstack_visual_indexes"] = 16, [0, 1]
    if family == "qwen2_vl":
        tower |= {"embed_dim": 32, "hidden_size": 64}
    tower |= {"fullatt_block_indexes": [1]} if older else {"num_position_embeddings": 64}
    config = tf.AutoConfig.for_model(
        family, text_config=text, vision_config=tower, tie_word_embeddings=True, **ids
    )
    return tokenizer, config, [pixels]


def _idefics3(family):
    tiles = [f"<row_{r}_col_{c}>" for r in range(1, 7) for c in range(1, 7)]
    extra = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer = make_tokenizer(extra, image="<image>")
    config = tf.AutoConfig.for_model(
        family,
        text_config={"model_type": "llama", **text_settings(tokenizer)},
        vision_config={**VIT, "image_size": 128, "patch_size": 16},
        scale_factor=2,
        pad_token_id=256,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    pixels = {
        "image_processor_type": f"{type(config).__name__.removesuffix('Config')}ImageProcessor",
        "size": {"longest_edge": 384},
        "max_image_size": {"longest_edge": 128},
    }
    return tokenizer, config, [pixels, {"image_seq_len": 16}]


def _llava(family):
    tokenizer = make_tokenizer(["<image>"], image="<image>", bos=True)
    tokenizer.chat_template = template("<image>")
    resolutions = {"image_grid_pinpoints": [[112, 224], [224, 112], [224, 224], [336, 112]]}
    more = {
        "llava": {},
        "llava_next": resolutions,
        UNKNOWN_FAMILY: {"vision_feature_layers": [-2, -1]},
    }[family]
    config = tf.AutoConfig.for_model(
        family,
        **more,
        text_config={"model_type": "llama", **text_settings(tokenizer)},
        vision_config={
            "model_type": "clip_vision_model",
            **VIT,
            "image_size": 112,
            "patch_size": 14,
        },
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    pixels = {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 112},
        "crop_size": {"height": 112, "width": 112},
    }
    if family == "llava_next":
        pixels |= resolutions | {"image_processor_type": "LlavaNextImageProcessor"}
    own = {
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    return tokenizer, config, [pixels, own]


def _gemma3(family):
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    tokenizer = make_tokenizer(named.values(), image="<boi>", bos=True, named=named)
    boi, eoi, soft = tokenizer.convert_tokens_to_ids(list(named.values()))
    config = tf.Gemma3Config(
        text_config={**text_settings(tokenizer), **WINDOWED},
        vision_config={**VIT, "image_size": 168, "patch_size": 14},
        mm_tokens_per_image=36,
        boi_token_index=boi,
        eoi_token_index=eoi,
        image_token_index=soft,
    )
    pixels = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 168, "width": 168}}
    return tokenizer, config, [pixels, {"image_seq_length": 36}]


def _llava_onevision(family):
    tokenizer = make_tokenizer(["<image>", "<video>"], image="<image>")
    sides = range(56, 281, 56)
    resolutions = {"image_grid_pinpoints": [[height, width] for height in sides for width in sides]}
    image, video = tokenizer.convert_tokens_to_ids(["<image>", "<video>"])
    config = tf.LlavaOnevisionConfig(
        text_config={"model_type": "qwen2", **text_settings(tokenizer)},
        vision_config={**SIGLIP, "image_size": 56},
        image_token_index=image,
        video_token_index=video,
        **resolutions,
    )
    pixels = {"image_processor_type": "LlavaOnevisionImageProcessor", **resolutions}
    pixels["size"] = {"height": 56, "width": 56}
    own = {"num_image_tokens": 16, "vision_feature_select_strategy": "full"}
    return tokenizer, config, [pixels, own]


def _internvl(family):
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "video_token": "<video>"}
    named["context_image_token"] = "<IMG_CONTEXT>"
    tokenizer = make_tokenizer(named.values(), image="<IMG_CONTEXT>", named=named)
    config = tf.InternVLConfig(
        text_config={"model_type": "qwen2", **text_settings(tokenizer)},
        vision_config={**VIT, "image_size": 84, "patch_size": 14, "use_mean_pooling": False},
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    pixels = {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": 6}
    pixels["size"] = {"height": 84, "width": 84}
    return tokenizer, config, [pixels, {"image_seq_length": 9}]


def _pixtral(family):
    tokenizer = make_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], image="[IMG]")
    merge = 2 if family == "mistral3" else 1
    make = tf.Mistral3Config if family == "mistral3" else tf.LlavaConfig
    config = make(
        text_config={"model_type": "mistral", **text_settings(tokenizer)},
        vision_config={"model_type": "pixtral", **VIT, "image_size": 192, "patch_size": 16},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    pixels = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 192}}
    own = {"processor_class": "PixtralProcessor", "patch_size": 16, "spatial_merge_size": merge}
    return tokenizer, config, [pixels, own]


def _paligemma(family):
    tokenizer = make_tokenizer(["<image>"], bos=True, named={"image_token": "<image>"})
    tokenizer.chat_template = None
    config = tf.PaliGemmaConfig(
        text_config={"model_type": "gemma", "head_dim": 16, **text_settings(tokenizer)},
        vision_config={**SIGLIP, "image_size": 84, "projection_dim": 64},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        projection_dim=64,
    )
    pixels = {"image_processor_type": "SiglipImageProcessor", "image_seq_length": 36}
    pixels |= {"processor_class": "PaliGemmaProcessor", "size": {"height": 84, "width": 84}}
    return tokenizer, config, [pixels]


def _gemma4(family):
    named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<soft>"}
    named |= {"boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
    tokenizer = make_tokenizer(named.values(), image="<soft>", bos=True, named=named)
    boi, eoi, soft, *_ = tokenizer.convert_tokens_to_ids(list(named.values()))
    text = {**text_settings(tokenizer), **WINDOWED, "global_head_dim": 32}
    text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
    config = tf.Gemma4Config(
        text_config=text | {"use_bidirectional_attention": "vision"},
        vision_config={
            **VIT,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 256,
        },
        boi_token_id=boi,
        eoi_token_id=eoi,
        image_token_id=soft,
    )
    own = {
        "image_processor": {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    return tokenizer, config, [own["image_processor"], own]


_MAKERS = {
    "idefics3": _idefics3,
    "smolvlm": _idefics3,
    "llava": _llava,
    "llava_next": _llava,
    UNKNOWN_FAMILY: _llava,
    "llava_onevision": _llava_onevision,
    "internvl": _internvl,
    "pixtral": _pixtral,
    "mistral3": _pixtral,
    "gemma3": _gemma3,
    "paligemma": _paligemma,
    "gemma4": _gemma4,
}
