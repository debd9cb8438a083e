"""Model types that transformers 5.27 loads in a way of their own, by its conversion mapping."""


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Their experts' matrices are called w1, w2 and w3.
NUMBERED = _types(
    """deepseek_v4 kimi_linear lfm2_moe minimax minimax_m2 minimax_m3_vl minimax_m3_vl_text
    mistral_large4_text mixtral phimoe"""
)
# It reads their experts one by one, decodes them, and holds each layer's in one tensor.
MERGED = NUMBERED | _types(
    """afmoe axk1 axk2 bailing_hybrid beam cohere2_moe deepseek_ocr2_text deepseek_v2 deepseek_v3
    deepseek_v32 dots1 ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite
    glm4v_moe_text glm5_next_text glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kimi_k2 kolibri1
    kolibri1_1 laguna longcat_flash mellum mimo_v2_flash minicpm5_moe nemotron_h olmoe param2moe
    qwen2_moe qwen3_5_moe_text qwen3_moe qwen3_next qwen3_omni_moe qwen3_omni_moe_text
    qwen4_exp_text qwen4_moe_text sarvam_mla sarvam_moe solar_open"""
)
# It gives each of their experts linear layers of its own, once the model is quantized.
SEPARATE = _types("llama4_text")
# It reads their experts only in one tensor, and would fill that at random if they came one by one.
FUSED_ONLY = _types(
    """aria_text diffusion_gemma_text ergo gemma4_text gpt_oss granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared hy_v4 hy_v4_vl_text inkling2_loop_text inkling2_text
    inkling_text jetmoe lara_mini mistral4 muse_spark_text openai_privacy_filter qwen3_vl_moe_text
    step3p5 zaya"""
)
# It gives linear layers within their decoder layers other names than the checkpoint's.
RENAMED = _types("axk2 bailing_hybrid deepseek_v4 hy_v3 kimi_linear laguna minicpm5_moe step3p5")
# It cuts one stored matrix into several linear layers.
SPLIT = _types("gte hrm_text jina_embeddings_v3 lara_mini nomic_bert param2moe sarvam_moe")
# It asks some linear layers for their `weight` as it initializes them, and packed ones have none.
NEED_WEIGHT = _types(
    """falcon falcon_mamba gpt_bigcode mamba mamba2 modernbert-decoder nanochat recurrent_gemma
    rwkv"""
)
# Of wrappers. It moves their language model to a prefix that auto-round fails to work out.
MOVED = _types(
    """aria audioflamingo3 aya_vision deepseek_ocr2 fuyu gemma3 glmasr got_ocr2 granite_speech
    granite_speech_plus internvl llava llava_next llava_next_video llava_onevision mistral3 mllama
    musicflamingo paligemma pp_chart2table qwen2_audio step3p7 unlimited_ocr vibevoice_asr
    video_llava vipllava voxtral voxtral_realtime"""
)
