"""The tensors that llama-quantize never quantizes, of any architecture.

llama.cpp multiplies by them in F32, or reads them element by element, or they are too small and
too sensitive to be worth it.
"""

import re

from streamq.models.gguf_model import GgufModel
from streamq.models.weights import TargetTensor

_IN_BUILD_9222 = (
    r"(?<!weight)$|_norm\.weight|ffn_gate_inp\.weight|altup|laurel|per_layer_model_proj"
    r"|^(position_embd|token_types)\.weight|ssm_conv1d|shortconv\.conv\.weight|attn_rel_b\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_SINCE = (
    r"(ffn_gate_tid2eid|engram_gate|conv2d_spatial|indexer\.[qk]_proj)\.weight|conv_dw"
    r"|^a\.(conv1d|gen\.wav\.quant)\.|a\.rvq\.codebook|mm\.a\.code_embd"
)
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_INKLING = r"(_conv|_clip|_res_query|attn_rel_bias)\.weight|\.loop_"
_BY_ARCHITECTURE = {
    "glm5-next": (
        rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)"
        r"|(ssm_[fg]_[ab]|ssm_beta|attn_kv_a_mqa|attn_[kv]_b)\.weight"
    ),
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}


def is_never_quantized(tensor: TargetTensor, model: GgufModel) -> bool:
    patterns = [_IN_BUILD_9222]
    if not model.as_build_9222:
        patterns += filter(None, (_SINCE, _BY_ARCHITECTURE.get(model.architecture)))
    is_vector = all(length == 1 for length in tensor.shape[:-1])
    return is_vector or any(re.search(pattern, tensor.name) for pattern in patterns)
