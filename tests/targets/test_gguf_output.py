"""A GGUF output has all that any output has: resuming, verifying, zarr, and guards."""

import shutil

import numpy as np
import pytest
from support.commands import run, run_json
from support.files import contents, edit_json, edit_tensors, flip_bit
from support.gguf_sources import decoded, gguf, gguf_ready, tensors_in, write_imatrix
from support.interrupting import interrupt

import streamq
from streamq.api import inspect, status
from streamq.targets.gguf.splits import SETTINGS_KEY

pytestmark = pytest.mark.quick

MANIFEST = "m.gguf.streamq-manifest.json"
DOWN = "blk.1.ffn_down_exps.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An odd vocabulary leaves tensors that need padding."""
    return gguf_ready(tmp_path_factory.mktemp("gguf") / "model", vocabulary=513)


@pytest.fixture(scope="module")
def plain(source):
    streamq.quantize(source, source.parent / "plain/m.gguf", recipe="BF16")
    return source.parent / "plain/m.gguf"


@pytest.fixture(scope="module")
def reference(source):
    streamq.quantize(source, source.parent / "reference/m.gguf")
    return contents(source.parent / "reference")


def test_a_file_and_its_manifest_lie_among_other_files(source, reference, tmp_path):
    assert set(reference) == {"m.gguf", MANIFEST}
    for name in ("notes.txt", "m.gguf.sha256", "mm-00001-of-00002.gguf", "model.gguf"):
        (tmp_path / name).write_text("mine")
    others = contents(tmp_path)
    result = run_json("quantize", source, tmp_path / "m.gguf", "--bits", "8")
    assert result["output_bytes"] == (tmp_path / "m.gguf").stat().st_size
    streamq.quantize(source, tmp_path / "m.gguf", restart=True, workers=1)
    assert contents(tmp_path) == others | reference
    assert streamq.quantize(source, tmp_path / "m.gguf", recipe="q4_k").already_finished
    assert (status(tmp_path / "m.gguf").state, inspect(tmp_path / "m.gguf").target) == (
        "finished",
        "gguf",
    )
    streamq.quantize(source, tmp_path / "folder", to="gguf")
    assert (tmp_path / "folder/model.gguf").read_bytes() == reference["m.gguf"]


def test_open_agrees_with_the_gguf_package(source, tmp_path):
    streamq.quantize(source, tmp_path / "m.gguf")
    expected = {name: decoded(tensor) for name, tensor in tensors_in(tmp_path / "m.gguf").items()}
    for _ in ("as an output", "as a source"):
        arrays = streamq.open(tmp_path / "m.gguf")
        assert arrays.keys() == expected.keys()
        np.testing.assert_array_equal(arrays[DOWN][2], expected[DOWN][2])
        (tmp_path / MANIFEST).unlink(missing_ok=True)


def test_no_one_else_s_file_is_replaced(source, plain, tmp_path):
    (tmp_path / "m.gguf").write_text("mine")
    with pytest.raises(streamq.InputError, match=r"m\.gguf exists"):
        streamq.quantize(source, tmp_path / "m.gguf", restart=True)
    assert contents(tmp_path) == {"m.gguf": b"mine"}
    for model, output in ((source, source / "m.gguf"), (plain, plain)):
        with pytest.raises(streamq.InputError, match="overlaps the source"):
            streamq.quantize(model, output, restart=True)


def test_resuming(source, reference, tmp_path):
    output, other = tmp_path / "out/m.gguf", shutil.copytree(source, tmp_path / "other")
    done = interrupt(source, output)
    assert not output.exists()
    edit_json(other / "tokenizer_config.json", lambda config: config.update(chat_template="new"))
    with pytest.raises(streamq.InputError, match="metadata or tokenizer changed"):
        streamq.quantize(other, output)
    assert streamq.quantize(source, output).pieces_resumed == done
    assert contents(output.parent) == reference


def test_a_flipped_bit_in_header_tensor_or_padding_is_mended(source, tmp_path):
    output = tmp_path / "m.gguf"
    streamq.quantize(source, output)
    good, embedding = contents(tmp_path), tensors_in(output)["token_embd.weight"]
    padding = embedding.data_offset + embedding.n_bytes
    assert padding % 32
    for byte in (40, padding - 1, padding, output.stat().st_size - 1):
        flip_bit(output, 8 * byte)
        assert not streamq.verify(output).ok
        assert streamq.verify(output, source=source, repair=True).ok
        assert contents(tmp_path) == good
    (tmp_path / MANIFEST).unlink()
    assert streamq.verify(output, source=source, repair=True).ok
    assert contents(tmp_path) == good


def test_a_store_exports_to_the_same_file(source, reference, shared_model, tmp_path):
    streamq.quantize(source, tmp_path / "m.zarr", to="gguf")
    streamq.export(tmp_path / "m.zarr", tmp_path / "out/m.gguf")
    assert contents(tmp_path / "out") == reference
    streamq.quantize(shared_model, tmp_path / "mlx.zarr")
    with pytest.raises(streamq.InputError, match="the target is mlx"):
        streamq.export(tmp_path / "mlx.zarr", tmp_path / "mlx.gguf")


def apart_from_settings(file):
    """Those of a job whose source is GGUF have no card."""
    reader = gguf.GGUFReader(file)
    keys = [(k, list(map(bytes, f.parts))) for k, f in reader.fields.items() if k != SETTINGS_KEY]
    tensors = [list(map(bytes, tensor.field.parts)) for tensor in reader.tensors]
    return keys, tensors, file.read_bytes()[reader.data_offset :]


def test_split_files_are_an_output_and_a_source(source, tmp_path):
    streamq.quantize(source, tmp_path / "m.gguf", recipe="BF16", shard_size="1MB")
    parts = sorted(tmp_path.glob("*.gguf"))
    assert parts[0].name == f"m-00001-of-{len(parts):05}.gguf" != parts[-1].name
    assert streamq.verify(parts[1], source=source).ok
    streamq.quantize(parts[1], tmp_path / "q.gguf")
    streamq.quantize(source, direct := tmp_path / "other/direct.gguf", method="rtn")
    assert apart_from_settings(tmp_path / "q.gguf") == apart_from_settings(direct)
    parts[1].write_bytes(parts[0].read_bytes())
    parts[2].unlink()
    with pytest.raises(streamq.InputError, match=f"{parts[2].name}: it is missing"):
        streamq.plan(parts[0])
    shutil.copy(parts[0], parts[2])
    with pytest.raises(streamq.InputError, match=r"its split\.no is 0"):
        streamq.plan(parts[0])
    for part in parts[1:3]:
        part.unlink()
    streamq.quantize(source, tmp_path / "m.gguf", restart=True)
    assert sorted(path.name for path in tmp_path.glob("*.gguf")) == ["m.gguf", "q.gguf"]


def test_a_quantized_gguf_keeps_the_tensors_whose_type_stays(source, tmp_path):
    first, second = tmp_path / "first.gguf", tmp_path / "second.gguf"
    streamq.quantize(source, first, recipe="Q8_0")
    result = streamq.quantize(first, second, recipe="Q8_0", tensor_type="ffn_down=F32")
    assert any("repacked without loss" in note for note in result.notes)
    before, after = tensors_in(first), tensors_in(second)
    assert after[DOWN].tensor_type.name == "F32"
    for name in before:
        np.testing.assert_array_equal(decoded(after[name]), decoded(before[name]))
    assert streamq.verify(second, source=first).ok
    with pytest.raises(streamq.InputError, match="writes only GGUF"):
        streamq.plan(first, to="mlx")


def test_importance_goes_to_its_own_expert(source, plain, small_pieces, tmp_path):
    importance = write_imatrix(tmp_path / "i.gguf", plain, unrouted=[2])[DOWN][:, None]
    exact, errors = decoded(tensors_in(plain)[DOWN]), []
    for name, imatrix in (("without.gguf", None), ("with.gguf", tmp_path / "i.gguf")):
        result = streamq.quantize(source, tmp_path / name, recipe="Q4_K_S", imatrix=imatrix)
        error = decoded(tensors_in(tmp_path / name)[DOWN]) - exact
        errors.append((importance * error**2).sum((1, 2)))
    assert (errors[1] < 0.5 * errors[0]).tolist() == [True, True, False]
    assert any("never saw 6 of" in warning for warning in result.warnings)


def test_the_importance_data_is_part_of_the_job(source, plain, tmp_path):
    output, ours, other = tmp_path / "out/m.gguf", tmp_path / "i.gguf", tmp_path / "j.gguf"
    write_imatrix(ours, plain)
    write_imatrix(other, plain, seed=1)
    interrupt(source, output, imatrix=ours)
    for imatrix in (other, None):
        with pytest.raises(streamq.InputError, match="the importance data changed"):
            streamq.quantize(source, output, imatrix=imatrix)
    ours = ours.rename(tmp_path / "moved.gguf")
    streamq.quantize(source, output, imatrix=ours)
    good = contents(output.parent)
    assert str(tmp_path).encode() not in b"".join(good.values())
    assert streamq.verify(output, source=source).ok
    flip_bit(output, 8 * output.stat().st_size - 999)
    for imatrix, cause in ((None, "Give the file with --imatrix"), (other, "not the importance")):
        with pytest.raises(streamq.InputError, match=cause):
            streamq.verify(output, source=source, repair=True, imatrix=imatrix)
    run("verify", output, "--source", source, "--repair", "--imatrix", ours)
    assert contents(output.parent) == good
    ours = ours.rename(tmp_path / "i.gguf")  # A new job records the name that it has then.
    streamq.quantize(
        source, tmp_path / "again/m.gguf", recipe=output.parent / MANIFEST, imatrix=ours
    )
    assert contents(tmp_path / "again") == good
    with pytest.raises(streamq.InputError, match="made for another model"):
        streamq.plan(gguf_ready(tmp_path / "wide", experts=4), imatrix=ours)


@pytest.mark.parametrize("preset", ["Q4_K_M", "F16"])
def test_a_value_beyond_an_f16_scale_stops_the_job(preset, source, tmp_path):
    def spoil(tensors):
        tensors["model.layers.1.self_attn.q_proj.weight"][7, 9] = 1e20

    edit_tensors(spoilt := shutil.copytree(source, tmp_path / "model"), spoil)
    with pytest.raises(streamq.InputError, match=r"q_proj\.weight holds .* at \[7, 9\]"):
        streamq.quantize(spoilt, tmp_path / "m.gguf", recipe=preset)
    assert not (tmp_path / "m.gguf").exists()


def test_a_manifest_that_was_left_behind_gives_no_right_to_the_name(source, plain, tmp_path):
    output = tmp_path / "m.gguf"
    streamq.quantize(source, output)
    output.rename(tmp_path / "kept.gguf")
    shutil.copy(plain, output)
    before = contents(tmp_path)
    for attempt in (
        lambda: streamq.quantize(source, output, restart=True),
        lambda: streamq.verify(output, source=source, repair=True),
        lambda: status(output),
    ):
        with pytest.raises(streamq.InputError, match="leaves it alone"):
            attempt()
    assert contents(tmp_path) == before
    assert inspect(output).kind == "source"
    output.unlink()
    assert not streamq.quantize(source, output, recipe="Q8_0").already_finished


def test_files_are_named_as_they_are_on_disk(source, tmp_path):
    options = {"recipe": "Q8_0", "shard_size": "1MB"}
    first = streamq.quantize(source, f"{tmp_path}/x.gguf/", **options).output
    names = sorted(path.name for path in tmp_path.glob("*.gguf"))
    assert first == str(tmp_path / names[0])
    assert streamq.plan(source, tmp_path / "x.gguf", **options).files == names
    streamq.export(first, tmp_path / "x.zarr")
    (tmp_path / names[1]).unlink()
    assert {damage.file for damage in streamq.verify(first).damaged} == {names[1]}


def test_an_imatrix_in_the_folder_is_not_a_second_model(plain, tmp_path):
    shutil.copy(plain, tmp_path)
    write_imatrix(tmp_path / "imatrix.gguf", plain)
    assert streamq.plan(tmp_path, to="gguf").fingerprint == streamq.plan(plain).fingerprint
