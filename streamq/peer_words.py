"""What other tools call things, and streamq's way to each.

These only lead to our names. An alias that worked would have to be kept for good.
"""

import re
from collections.abc import Collection, Mapping

_SOURCE = "The source is the first argument, SRC."
_OUTPUT = "The output is the second argument, OUT."
_OWN_DTYPE = "What is not quantized keeps its dtype, and `streamq dequantize` writes BF16."
_FOR_SERVERS = "Use --to compressed-tensors, or a preset such as --recipe W4A16."
_BY_CALIBRATION = "--recipe W4A16 --method gptq calibrates 4-bit weights on a text"

# Of llama-quantize, llama.cpp's converter, mlx_lm.convert, auto-round, llm-compressor and vLLM.
_OPTIONS = {
    "threads t nthreads n-threads num-threads jobs j max-workers num-workers": "Use --workers N.",
    "q-bits bit num-bits w-bits wbits b": "Use --bits N.",
    "q-group-size groupsize block-size g": "Use --group-size N.",
    "q-mode": "Use a rule, as in --rule '*=mxfp4'. Without one, MLX weights are affine.",
    "q quantize": "Leave it out: `streamq quantize` always quantizes, and --bits N says how far.",
    "d dequantize": "Run `streamq dequantize SRC OUT`.",
    "hf-path model m model-name-or-path model-id model-stub input i src remote": _SOURCE,
    "mlx-path outfile output output-dir output-path out-dir out o save-dir save-directory": _OUTPUT,
    "outtype": "Use --recipe TYPE, as in --recipe Q8_0, or --bits 16 to quantize nothing.",
    "scheme schemes preset profile type qtype quant quant-type quant-predicate quantization": (
        "Use --recipe NAME, as in --recipe W4A16 or --recipe Q4_K_M."
    ),
    "format formats target backend f": "Use --to TARGET, as in --to gguf.",
    "dtype model-dtype torch-dtype": _OWN_DTYPE,
    "target-bits target-bpw avg-bits": "Use --bpw N.",
    "max-shard-size split-max-size split-max-tensors keep-split": "Use --shard-size SIZE.",
    "max-memory max-buffer-size low-cpu-mem-usage use-temp-file": "Use --memory SIZE.",
    "ignore ignore-layers fp-layers": "Use --rule PATTERN=copy.",
    "layer-config": "Use --rule PATTERN=CODEC, or --recipe FILE.",
    "leave-output-tensor": "Use --rule role:head=copy.",
    "quant-lm-head": "Use a rule, as in --rule role:head=W8A16.",
    "asym": "Use --recipe W4A16_ASYM.",
    "dataset calibration-data data-path": "Use --text FILE.",
    "nsamples num-samples num-calibration-samples chunks": "Use --tokens N.",
    "seqlen seq-len max-seq-length ctx-size c": "Use --context N.",
    "alg algorithm": "Use --method NAME.",
    "force overwrite": "Use --restart.",
    "dry-run": "Run `streamq plan` with the same arguments.",
    "allow-requantize": "Leave it out: streamq reads quantized sources unasked.",
    "trust-remote-code": "Leave it out: streamq never runs a checkpoint's code.",
    "device device-map devices low-gpu-mem-usage": "Leave it out: streamq runs on the CPU.",
    "upload-repo": "streamq uploads nothing. Run `hf upload` on the output.",
}
_COMMANDS = {
    "convert compress oneshot quant quantise": "Use `streamq quantize SRC OUT`.",
    "resume": "Run the same `streamq quantize` command again.",
    "imatrix": "Use `streamq calibrate`.",
    "perplexity evaluate kl": "Use `streamq eval`.",
    "dump info show": "Use `streamq inspect`.",
    "check validate hash": "Use `streamq verify`.",
    "repair": "Use `streamq verify OUT --source SRC --repair`.",
    "list presets": "Use `streamq recipe --list`.",
    "estimate dry-run": "Use `streamq plan`.",
}
_TARGETS = {
    "vllm sglang transformers hf huggingface llm-compressor llmcompressor compressed-tensors ct": (
        _FOR_SERVERS
    ),
    "llama.cpp llama-cpp llamacpp llama ggml gguf ollama": "Use --to gguf.",
    "mlx mlx-lm mlx-vlm mac": "Use --to mlx.",
    "lmstudio lm-studio": "LM Studio loads both --to gguf and --to mlx.",
    "autoround auto-round": "Use --to auto-round.",
    "awq auto-awq autoawq gptq auto-gptq autogptq gptqmodel marlin": (
        f"streamq writes neither AWQ's files nor GPTQ's. For vLLM and transformers, "
        f"{_BY_CALIBRATION}, and --recipe W4A16 alone needs no text."
    ),
    "bnb bitsandbytes nf4": f"streamq does not write bitsandbytes' formats. {_FOR_SERVERS}",
}
_SCHEMES = {
    "fp8-static w8a8-fp8 fp8-e4m3 fpw8a16": (
        "Use --recipe FP8, which has static scales, or --recipe FP8_DYNAMIC, which needs no "
        "calibration."
    ),
    "fp4 w4a4": "Use --recipe NVFP4, or --recipe NVFP4A16, which quantizes only the weights.",
    "int4 w4 w4a8 w4afp8": "Use --recipe W4A16, which quantizes only the weights.",
    "int8 w8 int8-w8a8": "Use --recipe W8A8, or --recipe W8A16, which quantizes only the weights.",
    "f16 fp16 f32 bf16 float16 bfloat16 copy unquantized": "Use --bits 16 to quantize nothing.",
}
_METHODS = {
    "awq gptq-act gptaq ldlq": "The nearest is --method gptq.",
    "dwq autoround auto-round signround": "The nearest is --method tune.",
    "imatrix mse hqq": "The nearest is --method search.",
}


def _lead(table: Mapping[str, str], word: str) -> str:
    word = word.strip().lower().replace("_", "-").lstrip("-")
    return next((lead for words, lead in table.items() if word in words.split()), "")


def for_option(word: str, options: Collection[str]) -> str:
    """Nothing, where the lead is to an option that this command lacks."""
    lead = _lead(_OPTIONS, word)
    return lead if set(re.findall(r"--[a-z-]+", lead)) <= set(options) else ""


def for_command(word: str) -> str:
    return _lead(_COMMANDS, word)


def for_method(word: str) -> str:
    return _lead(_METHODS, word)


def for_format(word: str) -> str:
    """Given to --to or to --recipe. Tools differ on which of the two a word is."""
    word = word.strip()
    if low := re.fullmatch(r"(?:GGUF:)?(T?Q[12]_0)", word.upper()):
        return (
            f"llama.cpp's {low[1]} is not supported. streamq's smallest GGUF presets are IQ1_S and "
            "IQ1_M, and --size fits a budget."
        )
    if word.upper().startswith("UD-"):
        return "That is Unsloth's own mix for each model. For streamq's, give its size with --size."
    if typed := re.fullmatch(r"gguf:(\w+)", word, re.IGNORECASE):
        return f"Use --recipe {typed[1].upper()}."
    if grouped := re.fullmatch(r"(W[48]A16)[_-]?G(32|64|128)", word.upper()):
        return f"Use --recipe {grouped[1]} --group-size {grouped[2]}."
    if re.fullmatch(r"W[23567]A16(G\d+)?", word.upper()):
        return "Use --recipe W4A16 or W8A16. Only MLX and GGUF have other widths, with --bits."
    if width := re.fullmatch(r"q?([234568])(?:-?bits?)?", word.lower()):
        return f"Use --bits {width[1]}."
    return _lead(_TARGETS, word) or _lead(_SCHEMES, word)
