import math

import pytest
from generate_checkpoint import generate
from hypothesis import given
from hypothesis import strategies as st
from support.files import contents, edit_json, manifest_of
from support.memory import smallest_cap

import streamq
from streamq.codecs import CODECS
from streamq.containers.dtypes import QUANTIZABLE
from streamq.containers.safetensors_file import lay_out
from streamq.planning import pieces
from streamq.planning.layout import OutputTensor
from streamq.sizes import parse_size

pytestmark = pytest.mark.quick


@given(
    st.sampled_from(sorted(name for name, codec in CODECS.items() if not codec.row_block)),
    st.sampled_from(QUANTIZABLE),
    st.lists(st.integers(0, 7), max_size=3),
    st.integers(1, 9),
    st.integers(256, 5000),
)
def test_pieces_tile_every_part_and_are_cells_of_a_grid(name, dtype, outer, blocks, limit):
    codec = CODECS[name]
    shape = (*outer, blocks * codec.block)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", limit)
        piece_shape = pieces.choose_piece_shape(shape, codec.block)
    assert math.prod(piece_shape) <= limit
    assert_pieces_tile(codec, dtype, shape, piece_shape)


@given(
    st.sampled_from(sorted(name for name, codec in CODECS.items() if codec.row_block)),
    st.lists(st.integers(1, 3), max_size=2),
    st.integers(1, 400),
    st.integers(1, 9),
    st.integers(256, 100_000),
)
def test_pieces_are_whole_blocks_of_rows_where_a_codec_spans_rows(name, outer, rows, blocks, limit):
    codec = CODECS[name]
    shape = (*outer, rows, blocks * codec.block)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE_ELEMENTS", limit)
        piece_shape = pieces._whole_rows(shape, codec.row_block)
    assert math.prod(piece_shape) <= max(limit, codec.row_block * shape[-1])
    assert piece_shape[-2] == rows or piece_shape[-2] % codec.row_block == 0
    assert_pieces_tile(codec, "BF16", shape, piece_shape)


def assert_pieces_tile(codec, dtype, shape, piece_shape):
    placed = {part.name: part for part in lay_out("f", codec.parts(dtype, shape), {})[1]}
    parts = tuple(placed[part.suffix] for part in codec.parts(dtype, shape))
    tensor = OutputTensor("t", codec.name, dtype, shape, piece_shape, parts)

    ends, element = [part.offset for part in parts], 0
    for piece in range(tensor.grid.count):
        assert [span.offset for span in tensor.spans(piece)] == ends
        ends = [span.offset + span.size for span in tensor.spans(piece)]
        corner = tuple(map(math.prod, zip(tensor.grid.position(piece), piece_shape, strict=True)))
        assert corner == pieces.unravel(element, shape)
        assert tensor.grid.elements(piece).start == element
        element = tensor.grid.elements(piece).stop
    assert element == math.prod(shape)
    assert ends == [part.offset + part.size for part in parts]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("2g", 2**31),
        ("2GB", 2 * 10**9),
        ("2GiB", 2**31),
        (" 2 GB", 2 * 10**9),
        ("1.5G", 3 * 2**29),
        ("512mib", 2**29),
        ("4096", 4096),
        (4096, 4096),
    ],
)
def test_sizes_as_people_type_them(text, count):
    assert parse_size(text, "--memory") == count


@given(st.text("0123456789.kKmMgGiIbB -e,", max_size=8))
def test_any_other_size_is_refused_by_name(text):
    try:
        assert parse_size(text, "--memory") > 0
    except streamq.InputError as error:
        assert "--memory" in str(error)


def test_the_plan_is_exact(shared_model, reference):
    plan = streamq.plan(shared_model)
    files = contents(reference)
    assert plan.disk_bytes >= sum(map(len, files.values()))
    del files["streamq-manifest.json"]
    assert plan.output_bytes == sum(map(len, files.values()))
    assert sorted(plan.files) == sorted(files)
    assert plan.fingerprint == manifest_of(reference)["fingerprint"]
    assert 4.5 < plan.bits_per_weight < 4.7


def test_the_fingerprint_follows_bytes_and_not_resources(shared_model, model):
    usual = streamq.plan(shared_model).fingerprint
    assert streamq.plan(model, workers=1, memory="3GB").fingerprint == usual
    others = [{"bits": 3}, {"group_size": 32}, {"shard_size": "1MB"}, {"to": "safetensors"}]
    assert len({usual, *(streamq.plan(model, **each).fingerprint for each in others)}) == 5


@pytest.fixture
def wide(tmp_path):
    """Only a tensor that is larger than the cap would tempt a planner to cut it otherwise."""
    return generate(tmp_path / "m", "llama", hidden=4096, vocabulary=100_000, headers_only=True)


@pytest.mark.parametrize("method", ["rtn", "search"])
def test_memory_moves_neither_the_cuts_nor_the_fingerprint_of_a_method(method, wide):
    tight, roomy = (
        streamq.plan(wide, method=method, memory=cap, workers=16)
        for cap in (f"{smallest_cap(wide, method=method)}MiB", "64GiB")
    )
    assert (tight.workers, roomy.workers) == (1, 16)
    assert (tight.fingerprint, tight.pieces) == (roomy.fingerprint, roomy.pieces)


def test_memory_too_small_for_the_default_search_shows_in_the_fingerprint(wide):
    tight, roomy = (streamq.plan(wide, memory=cap) for cap in (f"{smallest_cap(wide)}MiB", "64GiB"))
    assert (tight.method, roomy.method) == ("rtn", "search")
    assert tight.fingerprint == streamq.plan(wide, method="rtn").fingerprint != roomy.fingerprint


def test_a_huge_model_folds_into_a_short_table(tmp_path):
    source = generate(tmp_path / "m", layers=12, hidden=4096, width=2048, headers_only=True)
    plan = streamq.plan(source, memory="512MiB")
    assert plan.source_bytes > 150e9
    assert len(plan.groups) < 20
    assert plan.memory_bytes <= 2**29


@pytest.mark.parametrize(("width", "codec"), [(96, "affine-4-g32"), (100, "copy")])
def test_rows_that_do_not_divide_fall_back_in_the_open(width, codec, tmp_path):
    source = generate(tmp_path / "m", "llama", width=width)
    plan = streamq.plan(source)
    assert [(g.name, g.count, g.codec) for g in plan.fallbacks] == [
        ("model.layers.*.mlp.down_proj.weight", 2, codec)
    ]
    result = streamq.quantize(source, tmp_path / "out")
    assert result.output_bytes == plan.output_bytes
    assert f"rows of {width}" in result.warnings[0]
    with pytest.raises(streamq.InputError, match=r"(?s)--strict.*layers\.1\.mlp\.down_proj"):
        streamq.quantize(source, tmp_path / "strict", strict=True)
    assert not (tmp_path / "strict").exists()


def test_a_setting_that_the_runtime_ignores_is_reported(model):
    yarn = {"rope_type": "yarn", "factor": 4.0}
    edit_json(model / "config.json", lambda config: config.update(rope_scaling=yarn))
    assert "ignores rope_scaling" in streamq.plan(model).warnings[0]
    with pytest.raises(streamq.InputError, match="ignores rope_scaling"):
        streamq.plan(model, strict=True)


def test_a_setting_that_the_runtime_cannot_load_is_refused(tmp_path):
    with pytest.raises(streamq.InputError, match="cannot load mixtral with head_dim = 32"):
        streamq.plan(generate(tmp_path / "m", "mixtral", experts=2, head_dim=32))


@pytest.mark.parametrize(
    "option",
    [
        {"bits": 7},
        {"group_size": 48},
        {"to": "onnx"},
        {"method": "best"},
        {"workers": 0},
        {"memory": "lots"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_the_source_is_read(option):
    with pytest.raises(streamq.InputError, match="--" + next(iter(option)).replace("_", "-")):
        streamq.plan("/no/such/model", **option)
