"""config.json, checked, in the words that Llama uses."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tailrace.checkpoints.files import shaped
from tailrace.checkpoints.spec import Activation, Positive, Rope, Size
from tailrace.core.errors import StartupError

Count = Annotated[int, Meta(ge=0, le=1 << 24)]
Cap = Annotated[float, Meta(ge=0, lt=1e30)]

_SYNONYMS = {
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
    "layer_norm_eps": "rms_norm_eps",
    "num_local_experts": "num_experts",
    "_sliding_window_pattern": "sliding_window_pattern",
}
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Keys that would change the maths, with the one value that is supported.
_FIXED = {
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "add_cross_attention": False,
    "is_decoder": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "position_embedding_type": "absolute",
}


class Config(Struct, kw_only=True):
    """A size of 0 is one that follows from the others."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Count = 0
    num_hidden_layers: Annotated[int, Meta(gt=0, le=1024)]
    num_attention_heads: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    max_position_embeddings: Annotated[int, Meta(gt=1, le=1 << 24)] = 2048
    original_max_position_embeddings: Count = 0
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    hidden_activation: str = "gelu_pytorch_tanh"
    attention_bias: bool = False
    mlp_bias: bool = False

    rope_theta: float = 10000.0
    rope_local_base_freq: float = 10000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    no_rope_layers: list[int] = []  # Despite its name, 1 marks a layer that has RoPE.
    no_rope_layer_interval: Size = 4

    sliding_window: Count = 0
    use_sliding_window: bool = False
    max_window_layers: Count = 28
    sliding_window_pattern: Size = 6
    layer_types: list[Literal["full_attention", "sliding_attention"]] = []

    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Cap = 0
    final_logit_softcapping: Cap = 0

    num_experts: Annotated[int, Meta(ge=0, le=1024)] = 0
    num_experts_per_tok: Count = 0
    moe_intermediate_size: Count = 0
    norm_topk_prob: bool = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []

    path: str  # For errors.

    def activation(self, name: str) -> Activation:
        if name not in _ACTIVATIONS:
            raise unsupported(self.path, f"the activation {name!r}")
        return _ACTIVATIONS[name]

    @property
    def context(self) -> int:
        """Qwen's recipe for YaRN leaves the old length in the config."""
        rope = self.rope()
        reach = rope.factor * rope.original_max_position_embeddings * (rope.rope_type == "yarn")
        return max(self.max_position_embeddings, int(min(reach, 1 << 24)))

    def rope(self, kind: str = "full_attention") -> Rope:
        """`kind` matters only where sliding layers have a RoPE of their own."""
        local = kind == "sliding_attention"
        given = self.rope_parameters.get(kind, {} if local else self.rope_parameters)
        given = shaped(given if local else self.rope_scaling or given, dict[str, Any], self.path)
        given = tidied(given)
        rope_type = given.get("rope_type", given.get("type", "default"))
        if "long_factor" in given:  # It has gone by several names.
            rope_type = "longrope"
        if rope_type not in ("default", "linear", "llama3", "yarn", "longrope"):
            raise unsupported(self.path, f"RoPE scaling of type {rope_type!r}")
        if given.get("llama_4_scaling_beta"):
            raise unsupported(self.path, "queries that are scaled by their position")
        usual = {
            "rope_theta": self.rope_local_base_freq if local else self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        fixed = {"rope_type": rope_type, "slowdown": 1.0}
        if self.original_max_position_embeddings:
            fixed["original_max_position_embeddings"] = self.original_max_position_embeddings
        rope = shaped(usual | given | fixed, Rope, self.path)
        if rope_type == "longrope" and "factor" not in given:
            stretch = self.max_position_embeddings / rope.original_max_position_embeddings
            return shaped(usual | given | fixed | {"factor": stretch}, Rope, self.path)
        return rope


def tidied(config: dict[str, Any]) -> dict[str, Any]:
    """With names in lower case, and without blank values."""
    tidy = {k: v.strip().lower() if isinstance(v, str) else v for k, v in config.items()}
    return {key: value for key, value in tidy.items() if value not in ("", None)}


def checked(values: dict[str, Any], defaults: dict[str, Any], path: Path) -> Config:
    """A null turns off what `defaults` would turn on."""
    config = tidied(defaults | {_SYNONYMS.get(key, key): value for key, value in values.items()})
    for key, usual in _FIXED.items():
        if config.get(key, usual) != usual:
            raise unsupported(path, f"{key} = {config[key]!r}")
    return shaped(config | {"path": str(path)}, Config, path)


def unsupported(path: Path | str, what: str) -> StartupError:
    return StartupError(
        f"{path} asks for {what}, which is not supported. docs/models.md lists what is."
    )
