"""Loads compressed-tensors and AutoRound checkpoints with their own libraries, and no streamq."""

import json
import re
import shutil
import subprocess
import sys
from unittest import mock

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.utils.match import match_targets
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 99, 4)[None]
_PART = re.compile(r"(.*)\.(weight(?:_packed|_scale|_shape|_zero_point|_global_scale)?)")
_OF_ACTIVATIONS = re.compile(r"\.(input|input_global|k|v)_scale$")
_OF_EXPERTS = re.compile(r"\.experts\.\d+\.\w+\.input_(global_)?scale$")
_SIZES = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.05,
}


def tiny(folder, model_type, as_published=True, **settings):
    """Without `as_published`, experts are saved fused, as transformers holds them."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, values in model.named_parameters():
        if name.endswith("bias") or (values.ndim > 1 and not values.any()):
            values.data.normal_(std=0.05)
    model.save_pretrained(folder, save_original_format=as_published)
    return folder


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def block_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def load(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, device_map="cpu", **options
    )
    # It has no place for them in fused experts, whose inputs it leaves unquantized.
    report["unexpected_keys"] = [n for n in report["unexpected_keys"] if not _OF_EXPERTS.search(n)]
    assert not any(report.values()), {key: sorted(own)[:3] for key, own in report.items()}
    return model


def logits(folder, **options):
    with torch.no_grad():
        return load(folder, **options)(TOKENS).logits.float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def decoded_tensors(folder):
    """Every tensor, with the quantized ones as the compressed-tensors library decodes them."""
    block, tensors, modules = block_of(folder), tensors_in(folder), {}
    schemes = {
        target: QuantizationScheme.model_validate(group)
        for group in block.get("config_groups", {}).values()
        for target in group["targets"]
    }
    for name in list(tensors):
        if _OF_ACTIVATIONS.search(name):
            del tensors[name]
        elif (match := _PART.fullmatch(name)) and f"{match[1]}.weight_scale" in tensors:
            modules.setdefault(match[1], {})[match[2]] = tensors[name]
    linear = torch.nn.Linear(1, 1)
    for module, parts in modules.items():
        if schemes:
            assert not match_targets(module, linear, block["ignore"])
            scheme = schemes[match_targets(module, linear, schemes)[0]]
            form = scheme.format
        else:
            packed = "weight_packed" in parts
            scheme = preset_name_to_scheme("MXFP4A16" if packed else "MXFP8A16", ["Linear"])
            form = "mxfp4-pack-quantized" if packed else "mxfp8-quantized"
        weight = BaseCompressor.get_value_from_registry(form).decompress(parts, scheme)["weight"]
        for part in parts:
            del tensors[f"{module}.{part}"]
        tensors[f"{module}.weight"] = weight.to(torch.bfloat16).contiguous()
    return tensors


def decoded(folder):
    """An unquantized checkpoint of those tensors, beside the folder."""
    plain = folder.with_name(f"{folder.name}-decoded")
    shutil.rmtree(plain, ignore_errors=True)
    plain.mkdir()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (plain / "config.json").write_text(json.dumps(config))
    save_file(decoded_tensors(folder), plain / "model.safetensors", {"format": "pt"})
    return plain


def auto_round_logits(folders):
    """For each, as loaded and with activations left as they are; or the error, as text.

    It runs in a process of its own, since auto-round changes for good how transformers loads MoEs.
    """
    result = folders[0].with_name("auto-round-logits.pt")
    subprocess.run([sys.executable, __file__, result, *folders], check=True)
    return torch.load(result)


def _with_auto_round(folder):
    try:
        model = load(folder)
    except (AssertionError, ValueError) as error:
        return str(error)
    with torch.no_grad():
        as_loaded = model(TOKENS).logits.float()
        with (
            mock.patch("auto_round.experimental.qmodules.mx._mx_qdq", lambda values, _: values),
        ):
            return as_loaded, model(TOKENS).logits.float()


if __name__ == "__main__":
    torch.save([_with_auto_round(folder) for folder in sys.argv[2:]], sys.argv[1])
