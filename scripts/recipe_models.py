"""Full-size stand-ins for the models that the published recipes were made for.

python scripts/recipe_models.py deepseek_v4_flash OUT
"""

import argparse
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from generate_checkpoint import RandomValues, Tensor, family_tensors, write_checkpoint

from streamq.models.roles import Role

_COMMON = {"torch_dtype": "bfloat16", "tie_word_embeddings": False, "eos_token_id": 0}
_FP8 = re.compile(r"(attn\.w\w+|indexer\.wq_b|shared_experts\.w\d)\.weight$")
_RUN = 2**22  # Bytes written at once.


def nemotron_lightning(folder: Path) -> Path:
    """NVIDIA-Nemotron-3.5-Lightning-30B-A3B in BF16, with its prediction block. Headers only.

    The order of layers and the shape of every quantized matrix are real: the JANG recipe lists
    them. How those widths divide into heads and groups, the convolution's length and the routing
    settings are assumed.
    """
    config = _COMMON | {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 2688,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_nextn_predict_layers": 1,
        "mtp_hybrid_override_pattern": "*E",
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": 64,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "intermediate_size": 1856,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "routed_scaling_factor": 2.5,
    }
    tensors = family_tensors("nemotron_h", config, "BF16")
    return write_checkpoint(folder, config, _with_float32(tensors, "correction_bias"), None)


def step3p5_48_layers(folder: Path) -> Path:
    """A step3p5 model in BF16 with the layers of the mixed MLX recipe. Headers only.

    The recipe gives the names, the 48 layers and that only the first is dense, but no shape. So
    every shape is assumed, to be that of Step-3.5-Flash, which has 45 layers.
    """
    full = [layer % 4 == 0 for layer in range(48)]
    config = _COMMON | {
        "model_type": "step3p5",
        "vocab_size": 128896,
        "hidden_size": 4096,
        "num_hidden_layers": 48,
        "num_attention_heads": 64,
        "num_attention_groups": 8,
        "attention_other_setting": {"num_attention_heads": 96, "num_attention_groups": 8},
        "head_dim": 128,
        "layer_types": ["full_attention" if each else "sliding_attention" for each in full],
        "rope_theta": [5e6 if each else 1e4 for each in full],
        "partial_rotary_factors": [0.5 if each else 1.0 for each in full],
        "sliding_window": 512,
        "intermediate_size": 11264,
        "moe_layers_enum": ",".join(map(str, range(1, 48))),
        "moe_num_experts": 288,
        "moe_top_k": 8,
        "moe_intermediate_size": 1280,
        "moe_router_scaling_factor": 3.0,
        "share_expert_dim": 1280,
    }
    tensors = family_tensors("step3p5", config, "BF16")
    return write_checkpoint(folder, config, _with_float32(tensors, "router_bias"), None)


def deepseek_v4_flash(
    folder: Path, layers: int = 43, headers_only: bool = True, **overrides: Any
) -> Path:
    """The first `layers` of DeepSeek-V4-Flash as published: FP4 experts, FP8 linears, and BF16.

    Names, shapes and dtypes are real, but the prediction layer is left out. The embedding and the
    head take 1 GB each whatever `layers` is, unless `overrides` sets a smaller vocab_size.
    """
    config = _COMMON | {
        "model_type": "deepseek_v4",
        "vocab_size": 129280,
        "hidden_size": 4096,
        "num_hidden_layers": layers,
        "num_hash_layers": min(3, layers),
        "compress_ratios": [0, 0, *[4, 128] * layers][:layers],
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "hc_mult": 4,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        },
        **overrides,
    }
    plain = family_tensors("deepseek_v4", config, "BF16")
    tensors = dict(pair for name, tensor in plain.items() for pair in _native(name, tensor))
    runs = None if headers_only else _NativeValues(config["n_routed_experts"]).runs
    return write_checkpoint(folder, config, tensors, runs)


def gemma4_26b_a4b(folder: Path) -> Path:
    """The text model of Gemma 4 26B-A4B in BF16. Headers only.

    The shapes come from third-party copies of its config. The tokenizer is of Gemma's kind, but
    has few tokens beyond the bytes.
    """
    config = _COMMON | {
        "model_type": "gemma4_text",
        "tie_word_embeddings": True,
        "bos_token_id": 2,
        "eos_token_id": 1,
        "vocab_size": 262144,
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    }
    write_checkpoint(folder, config, family_tensors("gemma4", config, "BF16"), None)
    _write_gemma_tokenizer(folder)
    return folder


def hunyuan_image(folder: Path) -> Path:
    """HunyuanImage-3.0 in BF16, with a few tensors for each of its other parts. Headers only.

    The AutoRound recipe gives the 32 layers of 64 experts, the names of the experts and routers,
    and that there are vae, vit and vit_aligner parts. Every other name and every shape is assumed:
    a width of 4,096, experts of 3,072, one shared expert, and 32 heads of 128 with 8 for K and V.
    """
    hidden, width, vocabulary, vision = 4096, 3072, 133120, 1152
    config = _COMMON | {
        "model_type": "hunyuan_image_3_moe",
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_hidden_layers": 32,
        "num_experts": 64,
    }
    shapes: dict[str, tuple[int, ...]] = {
        "model.wte": (vocabulary, hidden),
        "model.ln_f": (hidden,),
        "lm_head": (vocabulary, hidden),
        "time_embed.mlp.0": (hidden, 256),
        "vae.decoder.conv_in": (1024, 32, 3, 3, 3),
        "vae.decoder.mid.attn_1.q": (1024, 1024),
        "vit.encoder.layers.0.self_attn.q_proj": (vision, vision),
        "vit.encoder.layers.0.mlp.fc1": (4304, vision),
        "vit_aligner.layers.0": (hidden, vision),
    }
    for layer in range(32):
        own: dict[str, tuple[int, ...]] = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.qkv_proj": ((32 + 2 * 8) * 128, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "mlp.gate.wg": (64, hidden),
        }
        for mlp in ("shared_mlp", *(f"experts.{expert}" for expert in range(64))):
            own[f"mlp.{mlp}.gate_and_up_proj"] = (2 * width, hidden)
            own[f"mlp.{mlp}.down_proj"] = (hidden, width)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    tensors = {f"{n}.weight": Tensor(Role.LINEAR, "BF16", shape) for n, shape in shapes.items()}
    return write_checkpoint(folder, config, tensors, None)


def _write_gemma_tokenizer(folder: Path) -> None:
    space = "\u2581"
    specials = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    tokens = [*specials.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += [space, "a", f"{space}a"]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": number, "content": text, "special": True}
            for number, text in enumerate(specials.values())
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": space},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {text: number for number, text in enumerate(tokens)},
            "merges": [[space, "a"]],
        },
    }
    settings = {"tokenizer_class": "GemmaTokenizer", **specials}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _with_float32(tensors: dict[str, Tensor], ending: str) -> dict[str, Tensor]:
    return {
        name: tensor._replace(dtype="F32") if name.endswith(ending) else tensor
        for name, tensor in tensors.items()
    }


def _native(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    role, _, shape = tensor
    scale = name.removesuffix("weight") + "scale"
    if _is_routed(role):
        yield name, Tensor(role, "I8", (shape[0], shape[1] // 2))
        yield scale, Tensor(role, "F8_E8M0", (shape[0], shape[1] // 32))
    elif _FP8.search(name):
        yield name, Tensor(role, "F8_E4M3", shape)
        yield scale, Tensor(role, "F8_E8M0", tuple(-(-length // 128) for length in shape))
    elif role is Role.PARAMETER:
        yield name, Tensor(role, "I64" if name.endswith("tid2eid") else "F32", shape)
    else:
        yield name, tensor


def _is_routed(role: Role) -> bool:
    return role in (Role.EXPERT_GATE, Role.EXPERT_UP, Role.EXPERT_DOWN)


class _NativeValues:
    """Codes are windows of pools, as drawing 3 GB would be slower than the disk."""

    def __init__(self, experts: int) -> None:
        self.experts = experts
        self.random = random = np.random.default_rng(0)
        self.floats = {dtype: RandomValues(0, dtype) for dtype in ("BF16", "F32")}
        signs = random.integers(0, 2, 2 * _RUN, np.uint8) << 7
        self.pools = {
            "I8": random.integers(0, 256, 2 * _RUN, np.uint8),  # Any two FP4 codes are finite.
            "F8_E4M3": signs | random.integers(0x50, 0x7F, 2 * _RUN, np.uint8),  # 0x7F is NaN.
        }

    def runs(self, tensor: Tensor) -> Iterator[np.ndarray]:
        role, dtype, shape = tensor
        count = math.prod(shape)
        if dtype in self.floats:
            yield from self.floats[dtype].runs(tensor)
        elif dtype == "I64":  # Each token's experts must differ from one another.
            first = self.random.integers(self.experts, size=(shape[0], 1))
            yield ((first + np.arange(shape[1])) % self.experts).reshape(-1)
        elif dtype == "F8_E8M0":  # Exponents that bring the weights near 0.02.
            lowest = 119 if _is_routed(role) else 113
            yield self.random.integers(lowest, lowest + 3, count, np.uint8)
        else:
            for start in range(0, count, _RUN):
                offset = self.random.integers(_RUN)
                yield self.pools[dtype][offset : offset + min(_RUN, count - start)]


def main() -> None:
    writers = (
        nemotron_lightning,
        step3p5_48_layers,
        deepseek_v4_flash,
        gemma4_26b_a4b,
        hunyuan_image,
    )
    models = {write.__name__: write for write in writers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("output", type=Path, help="a folder that does not exist yet")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already")
    print(f"Generated the headers of {models[arguments.model](arguments.output)}")


if __name__ == "__main__":
    main()
