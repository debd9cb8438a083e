"""Whether transformers 5.27 ties a model's head to its embedding."""

from typing import Any

from streamq.models.config import text_model

_KEY = "tie_word_embeddings"
_NAMES = """bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot blenderbot-small
    bloom camembert cohere cohere2 cohere2_moe cohere_compass_text cpmant ctrl data2vec-text electra
    ernie ernie4_5 ernie4_5_moe falcon falcon_mamba gemma gemma2 gemma3 gemma3_text gemma3n
    gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified gemma4_unified_assistant
    gemma4_unified_text got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox_japanese granite_swa
    jetmoe lara_mini lfm2 lfm2_moe lfm3 mamba marian mbart megatron-bert minicpm3 modernbert-decoder
    moss_transcribe_diarize mpt mvp openai-gpt opt param2moe pegasus plbart prophetnet
    recurrent_gemma roberta roberta-prelayernorm roc_bert roformer smollm3 starcoder2 trocr
    vaultgemma whisper xglm xlm xlm-roberta xlm-roberta-xl xlnet xmod youtu zamba zamba2 zaya"""
# Version 4 leaves the key out of these models' configs, since it has its default value.
TIED_BY_DEFAULT = tuple(_NAMES.split())


def has_tied_head(config: dict[str, Any]) -> bool:
    levels = config, text_model(config)
    if any(_KEY in level for level in levels):
        return any(level.get(_KEY) for level in levels)
    return any(level.get("model_type") in TIED_BY_DEFAULT for level in levels)
