import os
import random
import shutil

import pytest
from generate_checkpoint import generate
from support.files import contents, edit_json, flip_bit, manifest_of
from support.interrupting import interrupt

import streamq
from streamq.codecs.affine import Affine
from streamq.containers.dtypes import ITEM_SIZES
from streamq.containers.safetensors_file import lay_out
from streamq.engine.audit import repair
from streamq.targets import shards

pytestmark = pytest.mark.quick

MANIFEST = "streamq-manifest.json"


def test_one_flipped_bit_anywhere_is_found_and_mended(any_output, small_pieces, tmp_path):
    source = generate(tmp_path / "model", layers=1, experts=2)
    streamq.quantize(source, any_output, shard_size="40KB")
    good, draw = contents(any_output), random.Random(0)
    in_arrays = [name for name in good if "/" in name and not name.startswith("files/")]
    padded = "model.layers.0.mlp.switch_mlp.up_proj.weight/c.1.2.0"
    names = [
        *sorted(good.keys() - set(in_arrays)),
        *draw.sample(in_arrays, min(12, len(in_arrays))),
    ]
    for name in names + [padded] * (padded in good):
        bits = 8 * len(good[name])
        for bit in (draw.randrange(64), draw.randrange(bits), bits - draw.randint(1, 80)):
            flip_bit(any_output / name, bit)
            found = streamq.verify(any_output)
            assert not found.ok
            assert [damage.file for damage in found.damaged] == [name]
            mended = streamq.verify(any_output, source=source, repair=True)
            assert mended.ok
            assert mended.repaired == found.damaged
            assert contents(any_output) == good


@pytest.fixture
def output(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "out")


def damage_scales(output):
    part = manifest_of(output)["outputs"][-1]["parts"][1]
    flip_bit(output / part["file"], 8 * part["offset"] + 300)
    return part["name"]


def test_damage_is_named_and_only_its_piece_is_redone(output, shared_model, monkeypatch):
    name = damage_scales(output)
    assert [damage.tensor for damage in streamq.verify(output).damaged] == [name]
    encoded, encode = [], Affine.encode_weighted
    monkeypatch.setattr(Affine, "encode_weighted", lambda *a: encoded.append(1) or encode(*a))
    assert streamq.verify(output, source=shared_model, repair=True).ok
    assert len(encoded) == 1


@pytest.mark.parametrize(
    "harm", [os.unlink, lambda file: os.truncate(file, 9), lambda file: os.truncate(file, 10**6)]
)
def test_files_that_are_lost_cut_or_grown(harm, shared_model, any_output):
    streamq.quantize(shared_model, any_output)
    good = contents(any_output)
    usual = ["model.safetensors", "config.json", "lm_head.scales/c.0.0", "zarr.json", MANIFEST]
    for name in filter(good.__contains__, usual):
        harm(any_output / name)
        assert not streamq.verify(any_output).ok
        assert streamq.verify(any_output, source=shared_model, repair=True).ok
        assert contents(any_output) == good


def test_the_wrong_source_repairs_nothing(output, tmp_path):
    other = generate(tmp_path / "other", experts=12, seed=1)
    damage_scales(output)
    before = contents(output)
    result = streamq.verify(output, source=other, repair=True)
    assert not result.ok
    assert result.source_differences
    assert contents(output) == before
    with pytest.raises(streamq.InputError, match="not this output's source"):
        streamq.verify(output, source=generate(tmp_path / "smaller", experts=4))
    (output / MANIFEST).unlink()
    with pytest.raises(streamq.StreamqError, match="cannot be made again"):
        streamq.verify(output, source=other, repair=True)


def test_a_repair_that_stops_leaves_no_loadable_file(output, shared_model, reference, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    os.truncate(output / "model.safetensors", 50_000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(repair._OnlyExpected, "write", stop)
        streamq.verify(output, source=shared_model, repair=True)
    assert (output / "model.safetensors").read_bytes()[:8] == bytes(8)
    assert streamq.verify(output, source=shared_model, repair=True).ok
    assert contents(output) == contents(reference)


def test_decoding_catches_an_encoder_that_checksums_cannot(shared_model, tmp_path, monkeypatch):
    encode = Affine.encode

    def swapped(self, data, dtype, parts):
        return encode(self, data, dtype, [parts[0], parts[2], parts[1]])

    monkeypatch.setattr(Affine, "encode", swapped)
    streamq.quantize(shared_model, tmp_path / "out", method="rtn")
    assert streamq.verify(tmp_path / "out").ok
    assert (
        "does not decode"
        in streamq.verify(tmp_path / "out", source=shared_model).damaged[0].problem
    )


def test_a_stray_shard_that_a_loader_would_read_is_reported(output):
    (output / "README.md").write_text("A model card is welcome.")
    assert streamq.verify(output).ok
    shutil.copy(output / "model.safetensors", output / "model-old.safetensors")
    assert [damage.file for damage in streamq.verify(output).damaged] == ["model-old.safetensors"]


def test_what_is_not_a_finished_output_never_verifies(shared_model, any_output):
    with pytest.raises(streamq.InputError, match="not an output"):
        streamq.verify(shared_model, source=shared_model, repair=True)
    interrupt(shared_model, any_output)
    with pytest.raises(streamq.StreamqError, match="unfinished"):
        streamq.verify(any_output)


def test_a_new_manifest_does_not_bring_in_an_edited_config(model, any_output):
    streamq.quantize(model, any_output, method="rtn")
    flip_bit(any_output / MANIFEST, 5000)
    before = contents(any_output)
    edit_json(model / "config.json", lambda config: config.update(rope_theta=5.0))
    with pytest.raises(streamq.StreamqError, match=r"(?s)which is right.*config\.json"):
        streamq.verify(any_output, source=model, repair=True)
    assert contents(any_output) == before
    next(any_output.rglob("config.json")).unlink()
    assert streamq.verify(any_output, source=model, repair=True).ok


def test_a_repair_that_fails_does_no_further_harm(output, shared_model, monkeypatch):
    damage_scales(output)
    before, encode = contents(output), Affine.encode_weighted

    def differently(self, data, dtype, parts, importance):
        return encode(self, data, dtype, [parts[0], parts[2], parts[1]], importance)

    monkeypatch.setattr(Affine, "encode_weighted", differently)
    with pytest.raises(streamq.StreamqError, match="cannot be made again"):
        streamq.verify(output, source=shared_model, repair=True)
    assert contents(output) == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_repair_never_writes_through_a_link(link, output, shared_model, tmp_path):
    (tmp_path / "mine").write_text("mine")
    (output / "model.safetensors").unlink()
    link(tmp_path / "mine", output / "model.safetensors")
    with pytest.raises(streamq.InputError, match="is a link"):
        streamq.verify(output, source=shared_model, repair=True)
    assert (tmp_path / "mine").read_text() == "mine"


@pytest.mark.parametrize(
    ("right", "wrong", "problem"),
    [
        (b'"U32"', b'"I32"', "safetensors reads it as I32"),
        (b'"U32"', b'"U64"', "safetensors cannot read it"),
        (b'"lm_head.scales"', b'"lm_head.scalez"', "safetensors cannot read it"),
    ],
)
def test_safetensors_catches_a_header_that_was_written_wrong(
    right, wrong, problem, shared_model, tmp_path, monkeypatch
):
    def miswritten(*arguments):
        header, tensors = lay_out(*arguments)
        return header.replace(right, wrong, 1), tensors

    monkeypatch.setattr(shards, "lay_out", miswritten)
    streamq.quantize(shared_model, tmp_path / "out")
    [damage] = streamq.verify(tmp_path / "out", source=shared_model, repair=True).damaged
    assert damage.file == "model.safetensors" and damage.problem.startswith(problem)
    monkeypatch.setenv("STREAMQ_PLAIN_READS", "1")  # The library maps files, so it is left out.
    assert streamq.verify(tmp_path / "out", source=shared_model).ok


@pytest.mark.parametrize("name", ["out", "out.zarr"])
def test_the_libraries_take_every_dtype_and_shape(name, tmp_path):
    shapes = [(), (0, 4), (4, 0), (3, 5)]
    tensors = [(f"{d}.{n}", d, shape) for d in ITEM_SIZES for n, shape in enumerate(shapes)]
    header, placed = lay_out("in", tensors, {})
    (source := tmp_path / "in.safetensors").write_bytes(header + bytes(sum(t.size for t in placed)))
    streamq.quantize(source, tmp_path / name, to="safetensors", bits=16)
    result = streamq.verify(tmp_path / name)
    assert result.ok and result.tensors == len(tensors)
