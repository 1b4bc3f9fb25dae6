"""A model's architecture, as a value read from config.json."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tailrace.checkpoints.files import read_json, shaped
from tailrace.core.errors import StartupError

Size = Annotated[int, Meta(gt=0, lt=1 << 22)]
Positive = Annotated[float, Meta(gt=0, lt=1e30)]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"


class Rope(Struct, frozen=True, kw_only=True):
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10000.0
    factor: Positive = 1.0
    original_max_position_embeddings: int
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True


class ModelSpec(Struct, frozen=True, kw_only=True):
    vocabulary: Size = field(name="vocab_size")
    width: Size = field(name="hidden_size")
    mlp_width: Size = field(name="intermediate_size")
    layers: Annotated[int, Meta(gt=0, le=1024)] = field(name="num_hidden_layers")
    heads: Size = field(name="num_attention_heads")
    kv_heads: Size = field(name="num_key_value_heads")
    head_dim: Size
    context: Annotated[int, Meta(gt=1, le=1 << 24)] = field(name="max_position_embeddings")
    norm_epsilon: Positive = field(name="rms_norm_eps", default=1e-6)
    tied: bool = field(name="tie_word_embeddings", default=False)
    rope: Rope

    @property
    def output_name(self) -> str:
        return EMBEDDING if self.tied else "lm_head.weight"

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the forward pass reads, in the order that it reads them."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (queries, self.width),
            "self_attn.k_proj": (keys, self.width),
            "self_attn.v_proj": (keys, self.width),
            "self_attn.o_proj": (self.width, queries),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.mlp_width, self.width),
            "mlp.up_proj": (self.mlp_width, self.width),
            "mlp.down_proj": (self.width, self.mlp_width),
        }
        table = (self.vocabulary, self.width)
        return {
            EMBEDDING: table,
            **{layer_name(i, part): layer[part] for i in range(self.layers) for part in layer},
            FINAL_NORM: (self.width,),
            self.output_name: table,
        }


def layer_name(layer: int, part: str) -> str:
    return f"model.layers.{layer}.{part}.weight"


def _tidied(config: dict[str, Any]) -> dict[str, Any]:
    """With names in lower case, and without blank values."""
    tidy = {k: v.strip().lower() if isinstance(v, str) else v for k, v in config.items()}
    return {key: value for key, value in tidy.items() if value not in ("", None)}


class _Heads(Struct):
    hidden_size: Size
    num_attention_heads: Size
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}
    max_position_embeddings: int = 2048


def _llama(config: dict[str, Any], path: Path) -> ModelSpec:
    plain = {
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rope_interleaved": False,
        "partial_rotary_factor": 1,
    }
    basics = shaped(config, _Heads, path)
    rope = _tidied(basics.rope_scaling or basics.rope_parameters)
    for key, usual in plain.items():
        if (value := rope.get(key, config.get(key, usual))) != usual:
            raise _unsupported(path, f"{key} = {value!r}")
    rope = {
        "rope_type": rope.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": basics.max_position_embeddings,
        **rope,
    }
    if rope["rope_type"] not in ("default", "linear", "llama3", "yarn"):
        raise _unsupported(path, f"RoPE scaling of type {rope['rope_type']!r}")
    derived = {
        "num_key_value_heads": basics.num_attention_heads,
        "head_dim": basics.hidden_size // basics.num_attention_heads,
        "max_position_embeddings": basics.max_position_embeddings,
    }
    return shaped({**derived, **config, "rope": rope}, ModelSpec, path)


ARCHITECTURES: dict[str, Callable[[dict[str, Any], Path], ModelSpec]] = {"llama": _llama}


def _unsupported(path: Path, what: str) -> StartupError:
    return StartupError(
        f"{path} asks for {what}, which is not supported. Choose an unquantised Llama-architecture "
        "model, such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = _tidied(read_json(path))
    architecture = str(config.get("model_type", ""))
    if architecture not in ARCHITECTURES:
        raise _unsupported(path, f"the architecture {architecture!r}")
    if "quantization_config" in config:
        raise _unsupported(path, "quantised weights (quantization_config)")
    spec = ARCHITECTURES[architecture](config, path)
    if spec.heads % spec.kv_heads or spec.head_dim % 16 or spec.head_dim > 256:
        raise _unsupported(
            path, f"{spec.heads} heads of {spec.head_dim} on {spec.kv_heads} KV heads"
        )
    if spec.width % 16:
        raise _unsupported(path, f"a hidden size of {spec.width}, which 16 does not divide")
    return spec
