"""Runs llama.cpp's converter on several folders, with one start of torch.

python llama_converter.py SOURCE_TREE FOLDER OUTPUT.gguf [FOLDER OUTPUT.gguf ...]
"""

import json
import runpy
import sys
import traceback
from pathlib import Path

tree, *jobs = sys.argv[1:]
sys.path[:0] = [tree, f"{tree}/gguf-py"]

from conversion import base, deepseek, kimi_k3  # noqa: E402

# It knows a tokenizer by a hash of its tokens, which a tiny one does not have.
base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
base.TextModel._set_vocab_glm = deepseek.DeepseekV32Model.set_vocab = base.TextModel._set_vocab_gpt2
kimi_k3.KimiK3Model.set_vocab = base.TextModel._set_vocab_gpt2

read_config = base.ModelBase.load_hparams


def as_published(folder, *others, **named):
    """Through transformers, some configs would lose keys that the converter needs."""
    config = json.loads((folder / "config.json").read_text())
    is_own = config["model_type"] in ("glm5_next", "kimi_k3", "qwen4_exp", "step3p5")
    return config if is_own else read_config(folder, *others, **named)


base.ModelBase.load_hparams = staticmethod(as_published)

for folder, output in zip(jobs[::2], jobs[1::2], strict=True):
    kind = ["--mmproj"] * Path(output).name.startswith("mmproj")
    sys.argv = ["convert", folder, "--outfile", output, "--outtype", "f32", *kind]
    try:
        runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
    except (Exception, SystemExit):
        Path(output).with_suffix(".error").write_text(traceback.format_exc())
