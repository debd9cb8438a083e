"""A tiny model of any type that transformers has, run as its users run it."""

import torch
import transformers
from compressed_oracle import TOKENS
from transformers.models.auto import modeling_auto

_SIZES = {
    name: size
    for size, names in {
        1: "n_group topk_group first_k_dense_replace",
        2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
        "num_decoder_layers num_encoder_layers num_attention_heads num_key_value_heads num_heads "
        "n_head n_heads encoder_attention_heads decoder_attention_heads num_experts "
        "num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_k",
        32: "image_size",
        64: "head_dim d_kv",
        128: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim "
        "vocab_size decoder_vocab_size pooler_hidden_size moe_intermediate_size kv_lora_rank "
        "q_lora_rank shared_expert_intermediate_size attention_hidden_size lru_width "
        "max_source_positions",
        256: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
        "ffn_hidden_size",
    }.items()
    for name in names.split()
}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_OWN_SIZES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gptj": {"rotary_dim": 16},
    "codegen": {"rotary_dim": 16, "n_head": 4},
    "mamba2": {"num_heads": 4, "n_groups": 1, "chunk_size": 8},
    "whisper": {"begin_suppress_tokens": None},
}
_KINDS = {
    "SPEECH_SEQ_2_SEQ": transformers.AutoModelForSpeechSeq2Seq,
    "SEQ_TO_SEQ_CAUSAL_LM": transformers.AutoModelForSeq2SeqLM,
    "MASKED_LM": transformers.AutoModelForMaskedLM,
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
}


def loader_of(model_type):
    for kind, loader in _KINDS.items():
        if model_type in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES"):
            return loader
    return transformers.AutoModel


def tiny_config(model_type):
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {key: size for key, size in _SIZES.items() if type(usual.get(key)) is int}
    own = _TOKEN_IDS | _OWN_SIZES.get(model_type, {})
    return transformers.AutoConfig.for_model(model_type, **sizes | own)


def saved(folder, model_type, loader=None):
    torch.manual_seed(0)
    model = (loader or loader_of(model_type)).from_config(tiny_config(model_type))
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def outputs(folder, model_type, loader=None, **options):
    loader = loader or loader_of(model_type)
    model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "input_features":
        given = torch.randn(1, config.num_mel_bins, 256, generator=generator)
    elif model.main_input_name == "pixel_values":
        given = torch.randn(1, 3, 32, 32, generator=generator)
    else:
        given = TOKENS
    if not config.is_encoder_decoder:
        return model(given)[0].float()
    # This runs the encoder before the model itself has been called.
    steps = model.generate(
        given, max_new_tokens=2, return_dict_in_generate=True, output_logits=True
    )
    return steps.logits[0].float()
