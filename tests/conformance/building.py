"""Any causal architecture of transformers, small and random, with windows shorter than the prompts."""

import copy
import warnings

import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = [
    name
    for name in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    if "text_config" not in tf.CONFIG_MAPPING[name].sub_configs
    and not name.startswith("musicgen")
    and tf.CONFIG_MAPPING[name].model_type == name
]
"""Without those that have a tower or an encoder. Their decoders are types of their own."""
N_BLOCKS = 4
VOCABULARY = 300
_MAX_PARAMETERS = 20_000_000
_SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim emb_dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size mamba_d_ssm embedding_dim input_embedding_size "
    "output_embedding_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads "
    "index_topk keep_window_size floor_scale index_n_heads swa_num_attention_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts linear_num_key_heads "
    "swa_num_key_value_heads num_global_key_value_heads",
    16: "head_dim d_head kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim "
    "linear_value_head_dim qk_head_dim index_head_dim swa_head_dim swa_v_head_dim global_head_dim "
    "hidden_size_per_layer_input linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state mamba_chunk_size chunk_size "
    "state_size ssm_state_size",
    6: "sliding_window attention_chunk_size window_size attention_window_size local_attention "
    "sliding_window_size",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    96: "intermediate_size ffn_dim n_inner d_inner ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff "
    "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size expert_ffn_hidden_size dense_intermediate_size "
    "moe_shared_expert_intermediate_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_ALSO_IF_UNSET = ("sliding_window", "num_key_value_heads", "num_experts_per_tok", "head_dim")
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "bailing_hybrid": {"n_group": 1, "num_experts": 4, "num_local_experts": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "gemma4_text": {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "gemma4_unified_text": {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}},
    "kimi_linear": {"num_experts_per_token": 2},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
"""By type, what the common sizes do not settle."""


def small_config(model_type):
    default = tf.AutoConfig.for_model(model_type)
    settings = _shrunk(
        default.to_dict(),
        default.num_hidden_layers if hasattr(default, "num_hidden_layers") else None,
    )
    settings.pop("model_type")
    return type(default)(**settings | _OWN.get(model_type, {}))


def _shrunk(settings, n_blocks):
    small = copy.deepcopy(settings)
    has_latent_keys = "kv_lora_rank" in settings
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = _shrunk(value, n_blocks)
        elif name in _SMALL and (
            isinstance(value, int) or (value is None and name in _ALSO_IF_UNSET)
        ):
            small[name] = _SMALL[name]
        elif isinstance(value, list) and len(value) == n_blocks:
            small[name] = _one_of_each(value, _SMALL.get(name))
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            small[name] = 0 if "pad" in name else 1
    if has_latent_keys:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    switches = {
        "use_sliding_window": True,
        "max_window_layers": 2,
        "is_decoder": True,
        "initializer_range": 0.1,
    }
    small |= {name: value for name, value in switches.items() if name in settings}
    if small.get("use_sliding_window") and set(small.get("layer_types") or ()) == {
        "full_attention"
    }:
        small["layer_types"] = ["full_attention", "sliding_attention"] * 2
    return small


def _one_of_each(by_block, size):
    """For fewer blocks, with every kind that there is."""
    if size:
        return [size] * N_BLOCKS
    kinds = [kind for n, kind in enumerate(by_block) if kind not in by_block[:n]]
    return (kinds * N_BLOCKS)[:N_BLOCKS]


def build(model_type):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        config = small_config(model_type)
        with torch.device("meta"):
            n_parameters = tf.AutoModelForCausalLM.from_config(config).num_parameters()
        if n_parameters > _MAX_PARAMETERS:
            raise NotImplementedError("it stays large")
        torch.manual_seed(0)
        module = tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in module.named_parameters():
            # Stock weights would hide a wrong state, a norm applied twice, or a missing sink.
            if name.endswith("A_log"):
                weight.uniform_(0.005, 0.05).log_()
            elif weight.ndim == 1 or not weight.any():
                weight.add_(0.1 * torch.randn_like(weight))
        logits = module(input_ids=torch.arange(10, 30)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise NotImplementedError("its logits are not finite")
    return module
