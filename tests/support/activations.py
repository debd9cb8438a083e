"""Jobs whose outputs have scales that only running the model can give."""

import numpy as np
from generate_checkpoint import write_tokenizer

import streamq
from support.files import edit_json

TOKENS = np.random.default_rng(0).integers(3, 97, (3, 24))
# One character each, since transformers reads any vocabulary of some Qwen models as bytes.
_WORDS = {number: chr(30 + number) for number in range(3, 97)}
STATIC_PRESETS = ("FP8", "NVFP4")


def calibration_for(source, folder, tokens=TOKENS):
    """Options that run `tokens` as one sequence. A tiny source with no tokenizer gets one."""
    if not (source / "tokenizer.json").exists():
        write_tokenizer(source, 3)
        words = {word: number for number, word in _WORDS.items()}
        edit_json(source / "tokenizer.json", lambda own: own["model"]["vocab"].update(words))
    text = folder / "text.txt"
    text.write_text(" ".join(_WORDS[number] for number in tokens.flat))
    return {"text": text, "tokens": tokens.size}


def quantize_on_text(source, output, tokens=TOKENS, **options):
    """It names no method, so the options must be such as choose gptq."""
    calibration = calibration_for(source, output.parent, tokens)
    return streamq.quantize(source, output, **calibration, **options)
