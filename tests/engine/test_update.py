"""--update: the bytes of a fresh run, from as little work as the change allows."""

import json
import shutil

import numpy as np
import pytest
from support.files import contents, edit_json, edit_tensors, flip_bit
from support.gguf_sources import tensors_in, write_imatrix
from support.interrupting import interrupt
from support.quantized_sources import deepseek_v3, requantized
from support.releases import EXPERT, change_weight, copy_of, counted_reads, fix_template, to_release

import streamq
from streamq.checkpoints.checkpoint import read_as_stored
from streamq.checkpoints.source import find_source
from streamq.engine import makers
from streamq.engine.known_sources import user_cache

JOBS = {
    "mlx": ("out", {}),
    "shards": ("out", {"shard_size": "300KB"}),
    "gguf": ("m.gguf", {"recipe": "Q4_K_M"}),
    "splits": ("m.gguf", {"recipe": "Q8_0", "shard_size": "900KB"}),
    "nvfp4": ("out", {"recipe": "NVFP4A16", "shard_size": "300KB"}),
    "budget": ("out", {"bpw": 4.2}),
}
every_job = pytest.mark.parametrize("job", JOBS)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return to_release(tmp_path_factory.mktemp("clean"))


@pytest.fixture
def source(clean, tmp_path):
    return copy_of(clean, tmp_path)


@pytest.fixture
def convert(source, tmp_path):
    def run(place, job, **more):
        name, options = JOBS[job]
        return streamq.quantize(source, tmp_path / place / name, **options | more)

    return run


def forbid_encoding(monkeypatch):
    monkeypatch.setattr(makers.Encode, "make", lambda *_: pytest.fail("it encoded a weight"))


def weights_in(folder):
    return {name: data for name, data in contents(folder).items() if "manifest" not in name}


@every_job
@pytest.mark.parametrize("is_remembered", [True, False])
def test_a_template_fix_encodes_nothing(job, is_remembered, convert, source, tmp_path, monkeypatch):
    convert("old", job)
    before = contents(tmp_path / "old")
    fix_template(source)
    with pytest.raises(streamq.InputError, match="--update redoes just what that touches"):
        convert("old", job)
    if not is_remembered:
        shutil.rmtree(user_cache())
    with monkeypatch.context() as patch, counted_reads(source) as (read, progress):
        forbid_encoding(patch)
        result = convert("old", job, update=True, progress=progress)
    assert result.pieces_resumed == result.pieces and not result.already_finished
    assert bool(read.keys() - {""}) != is_remembered
    convert("fresh", job)
    assert before != contents(tmp_path / "old") == contents(tmp_path / "fresh")
    assert convert("old", job, update=True).already_finished
    assert convert("old", job).already_finished


def test_files_that_do_not_change_are_not_written(convert, source, tmp_path):
    convert("old", "splits")
    first, *others = sorted((tmp_path / "old").glob("*.gguf"))
    inodes = [path.stat().st_ino for path in (first, *others)]
    fix_template(source)
    convert("old", "splits", update=True)
    assert others and [path.stat().st_ino for path in others] == inodes[1:]
    assert first.stat().st_ino != inodes[0]


@pytest.mark.parametrize("job", ["mlx", "shards", "gguf", "splits", "nvfp4"])
def test_a_changed_shard_redoes_only_its_own_pieces(job, convert, source, tmp_path):
    convert("old", job, method="rtn")
    file = change_weight(source)
    with counted_reads(source) as (read, progress):
        result = convert("old", job, method="rtn", update=True, progress=progress)
    assert result.pieces - result.pieces_resumed == 1
    assert file.name in result.notes[0]
    assert read["checking the source"] <= file.stat().st_size
    fresh = convert("fresh", job, method="rtn")
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")
    assert result.relative_error == pytest.approx(fresh.relative_error, rel=1e-4)
    assert streamq.verify(result.output, source=source).ok


def test_weights_that_share_a_global_scale_are_redone_together(convert, source, tmp_path):
    convert("old", "nvfp4", method="rtn")
    change_weight(source, "model.layers.0.self_attn.q_proj.weight", 40)
    result = convert("old", "nvfp4", method="rtn", update=True)
    assert result.pieces - result.pieces_resumed == 3
    convert("fresh", "nvfp4", method="rtn")
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")


def test_changed_weights_get_the_stored_importance(convert, source, tmp_path):
    convert("old", "gguf")
    output, name = tmp_path / "old/m.gguf", "model.layers.0.self_attn.v_proj.weight"
    before = {key: t.data.copy() for key, t in tensors_in(output).items()}
    change_weight(source, name, 30)
    with counted_reads(source) as (read, progress):
        result = convert("old", "gguf", update=True, progress=progress)
    assert "estimating importance" not in read
    assert any("importance that was stored" in note for note in result.notes)
    after = tensors_in(output)
    assert [k for k in before if not np.array_equal(before[k], after[k].data)] == [
        "blk.0.attn_v.weight"
    ]
    manifest = json.loads(output.with_name("m.gguf.streamq-manifest.json").read_text())
    assert manifest["outdated_importance"]

    whole = output.read_bytes()
    flip_bit(output, 8 * after["blk.1.attn_q.weight"].data_offset)
    assert streamq.verify(output, source=source, repair=True).ok
    assert output.read_bytes() == whole


def test_without_the_stored_importance_it_is_estimated_and_says_so(convert, source):
    convert("old", "mlx")
    shutil.rmtree(user_cache())
    change_weight(source)
    result = convert("old", "mlx", update=True)
    assert result.pieces - result.pieces_resumed == 1
    assert any("estimated anew" in note for note in result.notes)
    assert streamq.verify(result.output, source=source).ok


def test_an_imatrix_is_needed_only_where_weights_changed(convert, source, tmp_path):
    write_imatrix(imatrix := tmp_path / "imatrix.gguf", convert("plain", "gguf").output)
    convert("old", "gguf", imatrix=imatrix)
    change_weight(source)
    with pytest.raises(streamq.InputError, match="the importance data changed"):
        convert("old", "gguf", update=True)
    convert("old", "gguf", imatrix=imatrix, update=True)
    convert("fresh", "gguf", imatrix=imatrix)
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")


def test_a_changed_scale_of_a_quantized_source_counts(convert, source, tmp_path):
    requantized(source, deepseek_v3)
    convert("old", "mlx", method="rtn", bits=4)
    scales = read_as_stored(find_source(source)).tensors[f"{EXPERT}_scale_inv"]
    flip_bit(source / scales.file, 8 * scales.offset + 22)
    result = convert("old", "mlx", method="rtn", bits=4, update=True)
    assert result.pieces - result.pieces_resumed == 1
    convert("fresh", "mlx", method="rtn", bits=4)
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")


def test_new_shards_and_a_longer_vocabulary(convert, source, tmp_path):
    convert("old", "gguf", method="rtn")

    def lengthen(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = np.concatenate([tensors[name], tensors[name][:64]])

    edit_tensors(source, lengthen)
    edit_json(source / "config.json", lambda config: config.update(vocab_size=576))
    result = convert("old", "gguf", method="rtn", update=True)
    assert result.pieces - result.pieces_resumed == 2
    convert("fresh", "gguf", method="rtn")
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")


def test_a_new_end_token_reads_no_weight(convert, source, tmp_path):
    convert("old", "mlx")
    edit_json(source / "config.json", lambda config: config.update(eos_token_id=[1, 2]))
    with counted_reads(source) as (read, progress):
        convert("old", "mlx", update=True, progress=progress)
    convert("fresh", "mlx")
    assert read.keys() <= {""} and contents(tmp_path / "old") == contents(tmp_path / "fresh")


def test_a_config_that_reorders_weights_redoes_them(tmp_path):
    source = to_release(
        tmp_path, family="llama", num_attention_heads=4, num_key_value_heads=4, head_dim=64
    )
    old, fresh = tmp_path / "old/m.gguf", tmp_path / "fresh/m.gguf"
    streamq.quantize(source, old, recipe="Q8_0")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 128}
    edit_json(source / "config.json", lambda config: config.update(heads))
    result = streamq.quantize(source, old, recipe="Q8_0", update=True)
    assert result.pieces - result.pieces_resumed == 4  # Queries and keys, in two layers.
    streamq.quantize(source, fresh, recipe="Q8_0")
    assert old.read_bytes() == fresh.read_bytes()


def test_metadata_and_splits_change_with_no_encoding(convert, tmp_path, monkeypatch):
    convert("old", "gguf")
    options = {"shard_size": "500KB", "override_kv": "general.author=str:Someone"}
    convert("fresh", "gguf", **options)
    forbid_encoding(monkeypatch)
    convert("old", "gguf", update=True, **options)
    assert contents(tmp_path / "old") == contents(tmp_path / "fresh")


@pytest.mark.parametrize(
    "other", [{"bits": 8}, {"method": "rtn"}, {"bpw": 5}, {"rule": "o_proj=copy"}]
)
def test_other_options_are_no_update(other, convert, tmp_path):
    convert("old", "mlx")
    before = contents(tmp_path / "old")
    with pytest.raises(streamq.InputError, match="holds another job, finished"):
        convert("old", "mlx", update=True, **other)
    assert contents(tmp_path / "old") == before


def test_the_users_files_stay_and_block_nothing(convert, source, tmp_path):
    convert("old", "mlx")
    output = tmp_path / "old/out"
    (output / "README.md").write_text("mine")
    (output / "plots").mkdir()
    (output / "plots/loss.png").write_text("mine")
    fix_template(source)
    convert("old", "mlx", update=True)
    convert("old", "mlx", restart=True, bits=8)
    assert (output / "README.md").read_text() == (output / "plots/loss.png").read_text() == "mine"
    assert streamq.verify(output).ok


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("config.json", "has been edited"),
        ("chat_template.jinja", "did not write"),
        ("CHAT_template.jinja", "did not write"),
    ],
)
def test_an_update_overwrites_nothing_of_the_users(name, cause, convert, source, tmp_path):
    convert("old", "mlx")
    (source / "chat_template.jinja").write_text("theirs")
    (mine := tmp_path / "old/out" / name).write_text("mine")
    with pytest.raises(streamq.InputError, match=f"(?s){cause}"):
        convert("old", "mlx", update=True)
    assert mine.rename(tmp_path / "kept").read_text() == "mine"
    assert streamq.verify(convert("old", "mlx", update=True).output).ok


def test_a_damaged_piece_is_not_passed_on(convert, source, tmp_path):
    convert("old", "gguf")
    flip_bit(output := tmp_path / "old/m.gguf", 8 * output.stat().st_size - 99)
    before = output.read_bytes()
    fix_template(source)
    with pytest.raises(streamq.InputError, match="is damaged"):
        convert("old", "gguf", update=True)
    assert output.read_bytes() == before


def test_an_update_that_was_overtaken_starts_again(convert, source, tmp_path):
    convert("old", "gguf", method="rtn")
    output = tmp_path / "old/m.gguf"
    before = output.read_bytes()
    fix_template(source)
    interrupt(source, output, recipe="Q4_K_M", method="rtn", update=True)
    assert output.read_bytes() == before and streamq.verify(output).ok
    change_weight(source, "model.layers.0.self_attn.q_proj.weight")
    convert("old", "gguf", method="rtn", update=True)
    convert("fresh", "gguf", method="rtn")
    assert weights_in(tmp_path / "old") == weights_in(tmp_path / "fresh")


def test_with_no_finished_output_it_is_a_plain_job(convert, source, tmp_path):
    done = interrupt(source, tmp_path / "old/out")
    assert convert("old", "mlx", update=True).pieces_resumed == done


def test_what_cannot_be_updated_says_why(source, tmp_path):
    streamq.quantize(source, store := tmp_path / "out.zarr", method="rtn")
    with pytest.raises(streamq.InputError, match="is a zarr store"):
        streamq.quantize(source, store, method="rtn", update=True)
    with pytest.raises(streamq.InputError, match="Leave out one"):
        streamq.quantize(source, store, update=True, restart=True)


def test_a_config_that_ties_another_head_is_refused(convert, source):
    convert("old", "gguf")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=True))
    with pytest.raises(streamq.InputError, match="but the config ties them"):
        convert("old", "gguf", update=True)
