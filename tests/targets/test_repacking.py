"""MXFP4 and INT4 sources, in every target that can hold their codes."""

import numpy as np
import pytest
from support import quantized_sources as sources
from support.gguf_sources import decoded, tensors_in
from support.number_jobs import EXPERT, small_model
from support.read_back import opened

import streamq
from streamq.checkpoints.packings.grouped import Grouped, SymmetricIntegers
from streamq.codecs import CODECS
from streamq.codecs.affine import Centered
from streamq.codecs.codec import UnencodableError
from streamq.containers.dtypes import narrow

INT4, MXFP4 = sources.kimi_int4, sources.deepseek_v4
HELD = [
    (INT4, {"to": "mlx"}, "affine-4-g32"),
    (INT4, {"to": "jang"}, "affine-4-g32"),
    (INT4, {"to": "compressed-tensors"}, "ct-int4-g32"),
    (INT4, {"to": "gguf", "recipe": "Q4_0"}, "ggml-q4_0"),
    (MXFP4, {"to": "mlx"}, "mxfp4"),
    (MXFP4, {"to": "compressed-tensors"}, "ct-mxfp4"),
    (MXFP4, {"to": "auto-round"}, "ar-mxfp4-a4"),
    (MXFP4, {"to": "gguf"}, "ggml-mxfp4"),
]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """By packer: a model whose experts are quantized, and its exact values."""
    folders = {
        packer: small_model(tmp_path_factory.mktemp("packed") / "model") for packer in (INT4, MXFP4)
    }
    return {
        packer: (folder, sources.requantized(folder, packer, lambda name: "experts" in name))
        for packer, folder in folders.items()
    }


@pytest.mark.parametrize(("packer", "options", "codec"), HELD)
@pytest.mark.parametrize("method", ["rtn", "search"])
def test_codes_move_without_loss(packer, options, codec, method, packed, small_pieces, tmp_path):
    (source, exact), output = packed[packer], tmp_path / "out"
    result = streamq.quantize(source, output, method=method, **options)
    assert any(note.endswith(f"repacked without loss as {codec}.") for note in result.notes)
    assert not any("quantized already" in warning for warning in result.warnings)
    assert streamq.verify(output, source=source).ok
    if options["to"] == "gguf":
        found = decoded(tensors_in(output / "model.gguf")["blk.0.ffn_down_exps.weight"])[1]
    else:
        model, read = opened(source, output)
        found = read(next(weight for weight in model.weights if weight.stored.name == EXPERT))
    np.testing.assert_array_equal(found, exact[EXPERT])


@pytest.mark.parametrize(
    ("packer", "options", "harm", "cure"),
    [
        *((p, {"to": o["to"], "bits": 8}, "adds both", codec) for p, o, codec in HELD[:-1]),
        (MXFP4, {"to": "gguf", "rule": "*_exps.weight=Q8_0"}, "adds both", "ggml-mxfp4"),
        (MXFP4, {"to": "jang"}, "adds both", None),
        (INT4, {"to": "auto-round"}, "adds both", None),
        (INT4, {"to": "gguf"}, "saves no bytes", "ggml-q4_0"),
    ],
)
def test_the_plan_warns_of_error_that_buys_nothing(packer, options, harm, cure, packed):
    [warning] = (w for w in streamq.plan(packed[packer][0], **options).warnings if harm in w)
    assert f"As {cure} they are repacked" in warning if cure else "repacked" not in warning


@pytest.mark.parametrize("group", [32, 128])
def test_q4_0_rounds_only_scales_too_small_to_matter_and_refuses_those_too_large(group):
    source, target, random = Centered(4, group), CODECS["ggml-q4_0"], np.random.default_rng(0)

    def repacked(scales):
        codes = random.integers(0, 256, scales.size * group // 2, np.uint8)
        own = [codes, narrow(scales, "BF16"), narrow(-8 * scales, "BF16")]
        parts = target.empty_parts("BF16", (scales.size, group))
        target.repack(source, own, "BF16", parts)
        misses = target.decode(parts, "BF16") - source.decode(own, "BF16")
        return np.abs(misses).reshape(-1, group).max(axis=1)

    scales = np.float32(-(2 ** np.linspace(-40, 15.9, 500)))
    misses = repacked(scales)
    assert not misses[-scales >= 2**-17].any()
    assert 0 < misses.max() <= target.repack_tolerance
    with pytest.raises(UnencodableError) as caught:
        repacked(np.float32([1, 1e5]))
    assert group <= caught.value.index < group + 32


def test_integers_are_tuned_where_repacking_would_leave_nothing_to_tune(tmp_path):
    pytest.importorskip("torch")
    source, text = small_model(tmp_path / "model", family="llama"), tmp_path / "text"
    sources.requantized(source, INT4)
    text.write_text("The quick brown fox jumps over a dog. " * 50)
    output, options = tmp_path / "out", {"text": text, "iters": 1, "tokens": 64}
    options |= {"to": "compressed-tensors", "group_size": 32}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SymmetricIntegers, "lossless_codec", Grouped.lossless_codec)
        earlier = streamq.quantize(source, output, **options)
    assert streamq.plan(source, **options).fingerprint == earlier.fingerprint
    assert streamq.quantize(source, output, **options).already_finished
    assert streamq.verify(output, source=source).ok
    (output / "streamq-manifest.json").unlink()
    with pytest.raises(streamq.StreamqError, match="the weights were tuned"):
        streamq.verify(output, source=source, repair=True)
