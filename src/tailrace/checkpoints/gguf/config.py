"""The config.json that a GGUF file's metadata amounts to, and its names for tensors."""

from typing import Any

from tailrace.checkpoints.config import unsupported
from tailrace.checkpoints.gguf.header import Gguf
from tailrace.checkpoints.safetensors import damaged

_FAMILIES = {"qwen3moe": "qwen3_moe", "mistral3": "llama"}
# Their files interleave the two halves of each query and key head.
INTERLEAVED = ("llama", "mixtral", "smollm3")

_KEYS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_ROPE_KEYS = {
    "rope.scale_linear": "factor",
    "rope.scaling.factor": "factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_LARGEST_GEMMAS = {("gemma2", 46), ("gemma3", 62)}  # No key says that they scale queries otherwise.

_NAMES = {
    "^model.layers": "blk",
    "^model.embed_tokens": "token_embd",
    "^model.embed_positions": "position_embd",
    "^model.norm": "output_norm",
    "^lm_head": "output",
    "input_layernorm": "attn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    r"self_attn.(\w+)_proj": r"attn_\1",
    "self_attn.": "attn_",
    "mlp.gate$": "ffn_gate_inp",
    r"mlp.experts.(\d+).(\w+)_proj": r"ffn_\2.\1",
    r"mlp.experts.(\w+)_proj": r"ffn_\1_exps",
}


def spelling(family: str) -> dict[str, str]:
    after_attention = "post_attention_norm" if family.startswith("gemma") else "ffn_norm"
    fused = {"mlp.gate_up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
    mlp = fused if family == "phi3" else {r"mlp.(\w+)_proj": r"ffn_\1"}
    return _NAMES | {"post_attention_layernorm": after_attention} | mlp


def config_of(gguf: Gguf) -> dict[str, Any]:
    architecture = str(gguf.get("general.architecture", ""))
    if gguf.get("general.type", "model") != "model":
        raise unsupported(gguf.path, f"the GGUF type {gguf.get('general.type')!r}")
    if gguf.get(f"{architecture}.attention.temperature_scale"):
        raise unsupported(gguf.path, "queries that are scaled by their position")

    def found(names: dict[str, str]) -> dict[str, Any]:
        keys = {f"{architecture}.{key}": name for key, name in names.items()}
        return {name: gguf.get(key) for key, name in keys.items() if key in gguf.metadata}

    config = found(_KEYS)
    table = gguf.tensors.get("token_embd.weight")
    routed = architecture == "llama" and config.get("num_experts")
    config |= {
        "model_type": "mixtral" if routed else _FAMILIES.get(architecture, architecture),
        "vocab_size": table.shape[0] if table else None,
        "tie_word_embeddings": "output.weight" not in gguf.tensors,
        "attention_bias": "blk.0.attn_q.bias" in gguf.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in gguf.tensors,
        "norm_topk_prob": True,
        "rope_scaling": _rope_scaling(gguf, architecture, found(_ROPE_KEYS)),
    }
    try:
        share = config.get("hidden_size", 0) // config.get("num_attention_heads", 1)
        head_dim = config.setdefault("head_dim", share)
        large = (architecture, config.get("num_hidden_layers")) in _LARGEST_GEMMAS
        config["query_pre_attn_scalar"] = (share if large else head_dim) or None
        if turned := gguf.get(f"{architecture}.rope.dimension_count"):
            config["partial_rotary_factor"] = min(1, (turned + 0.5) / head_dim)
    except (TypeError, ZeroDivisionError):
        raise damaged(gguf.path, "its heads have no one size") from None
    return config


def _rope_scaling(gguf: Gguf, architecture: str, given: dict[str, Any]) -> dict[str, Any]:
    # Llama 3's scaling and LongRoPE are both stored as a divisor for each frequency.
    for short, long in (("rope_freqs",) * 2, ("rope_factors_short", "rope_factors_long")):
        if {f"{short}.weight", f"{long}.weight"} <= gguf.tensors.keys():
            return {
                "short_factor": gguf.floats(f"{short}.weight"),
                "long_factor": gguf.floats(f"{long}.weight"),
                "attention_factor": gguf.get(f"{architecture}.rope.scaling.attn_factor", 1.0),
            }
    kind = gguf.get(f"{architecture}.rope.scaling.type", "linear")
    return given | {"rope_type": kind} if kind != "none" and given.get("factor") else {}
