"""Presets for every tensor of every architecture, against the functions behind llama-quantize."""

import ctypes
import json
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p

from support.current_llama_cpp import FOLDER, needs_current_llama_cpp, source_text
from support.gguf_sources import write_hollow
from support.plans import plan_of

from streamq import methods
from streamq.containers.ggml_types import GGML_TYPES
from streamq.recipes.presets.llama_cpp import DESCRIPTIONS, LARGE_ENDS, file_type

LISTING = """
import gguf, json
print(json.dumps({
    "types": {kind.value: [kind.name, *sizes] for kind, sizes in gguf.GGML_QUANT_SIZES.items()},
    "tensors": {
        gguf.MODEL_ARCH_NAMES[architecture]: list(filter(None, map(gguf.TENSOR_NAMES.get, kinds)))
        for architecture, kinds in gguf.MODEL_TENSORS.items()
    },
}))
"""
HEADS, BF16 = 8, 30


class Description(ctypes.Structure):
    _fields_ = (
        ("architecture", c_char_p),
        *((name, c_uint32) for name in ("embd", "ff", "layer", "head", "head_kv", "expert")),
        ("head_sizes", c_uint32 * 2),
    )


class Parameters(ctypes.Structure):
    _fields_ = (("numbers", c_int * 4), ("flags", c_bool * 6), ("pointers", c_void_p * 5))


class Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def listed_by_gguf_py():
    """In a process of its own, since an older release of that package is installed."""
    command = [sys.executable, "-B", "-c", LISTING]
    return json.loads(subprocess.check_output(command, cwd=FOLDER / "src" / "gguf-py"))


def call(name, result, *arguments):
    suffix = "dylib" if sys.platform == "darwin" else "so"
    function = ctypes.CDLL(str(FOLDER / "build" / "bin" / f"libllama.{suffix}"))[name]
    function.restype = result
    found = function(*arguments)
    return c_void_p(found) if result is c_void_p else found


def their_types(architecture, shapes, presets, layers, key_heads, experts):
    """src/llama-ext.h declares these functions, under C++'s names."""
    sizes = 256, 256, layers, HEADS, key_heads, experts, (32, 32)
    model = call(
        "_Z31llama_quant_model_from_metadataPK22llama_quant_model_desc",
        c_void_p,
        ctypes.byref(Description(architecture.encode(), *sizes)),
    )
    parameters = call("llama_model_quantize_default_params", Parameters)
    state = call(
        "_Z16llama_quant_initPK11llama_modelPK27llama_model_quantize_params",
        c_void_p,
        model,
        ctypes.byref(parameters),
    )
    arena = call("ggml_init", c_void_p, Arena(1024 * len(shapes), None, True))
    tensors, found = (c_void_p * len(shapes))(), (c_int * len(shapes))()
    for index, (name, shape) in enumerate(shapes.items()):
        lengths = (c_int64 * len(shape))(*shape[::-1])
        tensor = call("ggml_new_tensor", c_void_p, arena, BF16, len(shape), lengths)
        tensors[index] = call("ggml_set_name", c_void_p, tensor, name.encode())
    for preset in presets:
        call(
            "_Z25llama_quant_compute_typesP19quantize_state_impl11llama_ftypePP11ggml_tensorP9"
            "ggml_typem",
            None,
            *(state, file_type(preset, ""), tensors, found, c_size_t(len(shapes))),
        )
        yield {name: GGML_TYPES[kind].name for name, kind in zip(shapes, found, strict=True)}
    call("ggml_free", None, arena)


def shapes_of(templates, layers, columns):
    """In llama-quantize's order. Any tensor may be a matrix here, and some are stacks."""
    shapes = {}
    for layer in (None, *range(layers)):
        own = {
            t.format(bid=layer or 0, xid=0)
            for t in templates
            if t.startswith("blk.") != (layer is None)
        }
        for name in sorted(f"{name}.weight" for name in own):
            is_stack = "exps." in name or name.endswith("_b.weight")
            shapes[name] = (2, 2, columns) if is_stack else (2, columns)
    return shapes


def differences(folder, architecture, templates, presets, layers, key_heads, experts, columns):
    shapes = shapes_of(templates, layers, columns)
    source = write_hollow(
        folder / "model.gguf",
        architecture,
        {name: ("BF16", shape) for name, shape in shapes.items()},
        block_count=layers,
        expert_count=experts,
        attention__head_count=HEADS,
        attention__head_count_kv=key_heads,
    )
    found = their_types(architecture, shapes, presets, layers, key_heads, experts)
    for theirs, preset in zip(found, presets, strict=True):
        for tensor in plan_of(source, recipe=preset, method="rtn").layout.tensors:
            ours = tensor.dtype if tensor.codec == "copy" else tensor.codec[5:].upper()
            if ours != theirs[tensor.name]:
                yield architecture, preset, layers, tensor.name, ours, theirs[tensor.name]


@needs_current_llama_cpp
def test_every_type_that_ggml_has():
    theirs = {int(number): tuple(kind) for number, kind in listed_by_gguf_py()["types"].items()}
    assert {n: kind for n, kind in GGML_TYPES.items() if kind.name != "Q8_1"} == {
        n: kind for n, kind in theirs.items() if kind[0] != "Q8_1"
    }


@needs_current_llama_cpp
def test_every_architecture(tmp_path):
    known = source_text("src/llama-arch.cpp")
    listed = listed_by_gguf_py()["tensors"]
    listed = {name: own for name, own in listed.items() if f'"{name}"' in known}
    assert len(listed) > 150
    presets, wrong = ["Q3_K_M", "Q4_K_M", "MXFP4_MOE"], []
    for architecture, templates in listed.items():
        if architecture not in ("clip", "gptj"):  # llama.cpp has their names, but no model.
            wrong += differences(tmp_path, architecture, templates, presets, 3, 2, 0, 256)
    assert not wrong, "\n".join(map(str, wrong))


@needs_current_llama_cpp
def test_every_preset_by_layers_heads_and_experts(monkeypatch, tmp_path):
    monkeypatch.setattr(methods, "_refuse_unguided", lambda *_: None)  # Nothing is encoded.
    names = ["attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"]
    # The others take an imatrix or options, so test_llama_presets.py runs llama-quantize on them.
    presets = [name for name in DESCRIPTIONS if name not in ("IQ3_XXS", *LARGE_ENDS)]
    wrong = []
    for number, layers in enumerate([1, 2, 7, 8, 9, 15, 16, 17, 24, 31, 48, 61, 80, 94]):
        experts, key_heads = (0, 8, 64)[number % 3], (2, 8)[number % 2]
        templates = ["token_embd", *["output"] * (number % 4 > 0)]
        templates += [f"blk.{{bid}}.{name}" for name in names + ["ffn_down_exps"] * bool(experts)]
        architecture = "falcon" if number % 5 == 3 else "llama"
        sizes = layers, key_heads, experts, (256, 256, 288, 256, 40)[number % 5]
        wrong += differences(tmp_path, architecture, templates, presets, *sizes)
    assert wrong == []
