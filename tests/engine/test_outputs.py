"""What an output holds, and where streamq refuses to write."""

import json
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from generate_checkpoint import generate
from safetensors.numpy import save_file
from support.commands import COMMAND
from support.files import INDEX, contents, load_tensors, manifest_of, raw_tensors
from support.interrupting import interrupt

import streamq
from streamq.containers.safetensors_file import lay_out


def test_bytes_do_not_depend_on_resources_or_on_how_files_are_read(model, tmp_path, monkeypatch):
    source = generate(tmp_path / "big", experts=8, hidden=1024, width=512, vocabulary=5000)
    streamq.quantize(source, tmp_path / "a", workers=1, memory="400MiB")
    monkeypatch.setenv("STREAMQ_PLAIN_READS", "1")
    streamq.quantize(source, tmp_path / "b", workers=5, memory="2GiB")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_unquantized_tensors_keep_their_bytes_and_experts_their_order(shared_model, tmp_path):
    streamq.quantize(shared_model, tmp_path / "out", bits=16)
    before, after = load_tensors(shared_model), load_tensors(tmp_path / "out")
    experts = [before[f"model.layers.1.mlp.experts.{e}.up_proj.weight"] for e in range(12)]
    assert (
        after["model.layers.1.mlp.switch_mlp.up_proj.weight"].tobytes()
        == np.stack(experts).tobytes()
    )
    assert after["model.norm.weight"].dtype == ml_dtypes.bfloat16
    assert "quantization" not in json.loads((tmp_path / "out/config.json").read_text())


def test_the_manifest_accounts_for_every_tensor_and_names_no_path(shared_model, reference):
    manifest, source = manifest_of(reference), load_tensors(shared_model)
    records = {record["name"]: record for record in manifest["tensors"]}
    assert records.keys() == source.keys()
    assert all(record["checksum"] and record["reason"] for record in records.values())
    copied = {name for name, record in records.items() if record["status"] == "copied"}
    assert copied == {name for name in source if "norm" in name or name.endswith("mlp.gate.weight")}
    stored = load_tensors(reference)
    assert all(stored[name].tobytes() == source[name].tobytes() for name in copied)

    expert = source["model.layers.0.mlp.experts.10.down_proj.weight"].astype(np.float64)
    decoded = streamq.open(reference)["model.layers.0.mlp.switch_mlp.down_proj.weight"][
        10
    ].compute()
    recorded = records["model.layers.0.mlp.experts.10.down_proj.weight"]["error"]["relative"]
    assert recorded == pytest.approx(
        np.linalg.norm(decoded - expert) / np.linalg.norm(expert), 1e-4
    )
    assert not any(
        str(shared_model.parents[1]).encode() in data for data in contents(reference).values()
    )


def test_shards_keep_to_their_size_and_the_index_is_true(shared_model, reference, tmp_path):
    streamq.quantize(shared_model, tmp_path / "out", shard_size="100KB")
    shards = list(tmp_path.glob("out/model-*.safetensors"))
    assert len(shards) > 3
    assert raw_tensors(tmp_path / "out") == raw_tensors(reference)
    index = json.loads((tmp_path / "out" / INDEX).read_text())["weight_map"]
    for shard in shards:
        length = int.from_bytes(shard.read_bytes()[:8], "little")
        assert shard.stat().st_size - length - 8 <= 100_000
        names = json.loads(shard.read_bytes()[8 : 8 + length]).keys() - {"__metadata__"}
        assert names == {name for name, file in index.items() if file == shard.name}


def decode_as_the_manifest_says(output, record):
    raw = raw_tensors(output)
    codes, scales, biases = (raw[part["name"]]["data"] for part in record["parts"])
    bits, group = (int(word.lstrip("g")) for word in record["codec"].split("-")[1:])
    stream = np.unpackbits(np.frombuffer(codes, np.uint8), bitorder="little").reshape(-1, bits)
    grid = [np.frombuffer(part, np.float32)[:, None] for part in (scales, biases)]
    values = (stream @ (1 << np.arange(bits))).reshape(-1, group) * grid[0] + grid[1]
    return values.reshape(record["shape"])


def test_any_tensor_file(any_output, small_pieces, tmp_path):
    random = np.random.default_rng(0)
    quantized = {"w": (70, 128), "experts/up": (3, 50, 64), "../x": (2, 3, 4, 64), "W": (1, 6400)}
    tensors = {name: random.standard_normal(shape, np.float32) for name, shape in quantized.items()}
    tensors |= {
        "scalar": np.array(2.5, np.float32),
        "empty": np.zeros((0, 64), np.float32),
        "zarr.json": np.arange(7000),
        "files": np.ones((4, 64), bool),
        "conv": random.standard_normal((40, 40, 3, 3)).astype(np.float16),
        "mlp.gate.weight": random.standard_normal((4, 64), np.float32),
    }
    save_file(tensors, tmp_path / "any.safetensors")
    streamq.quantize(tmp_path / "any.safetensors", any_output, to="safetensors", bits=5)
    assert streamq.verify(any_output, source=tmp_path / "any.safetensors").ok
    streamq.export(any_output, tmp_path / "files")
    arrays = streamq.open(any_output)
    assert arrays.keys() == tensors.keys()
    for record in manifest_of(any_output)["outputs"]:
        name = record["name"]
        if name in quantized:
            decoded = decode_as_the_manifest_says(tmp_path / "files", record)
            np.testing.assert_allclose(decoded, tensors[name], atol=0.2)
            np.testing.assert_allclose(arrays[name].compute(), decoded, atol=1e-6)
        else:
            np.testing.assert_array_equal(arrays[name].compute(), tensors[name])


def test_names_that_would_collide_are_refused(tmp_path):
    ones = np.ones((2, 64), np.float32)
    save_file({"a": ones, "a.scales": ones[0]}, tmp_path / "t.safetensors")
    with pytest.raises(streamq.InputError, match=r"named a\.scales"):
        streamq.plan(tmp_path / "t.safetensors", to="safetensors")


def test_a_tensor_of_more_than_2_to_the_32_elements(tmp_path):
    shape = (2**16 + 3, 2**16)
    header, [stored] = lay_out("", [("w", "F16", shape)], {})
    last_row = np.linspace(-1, 1, 2**16).astype(np.float16)
    with (tmp_path / "t.safetensors").open("wb") as file:
        file.write(header)
        file.seek(stored.offset + stored.size - last_row.nbytes)
        file.write(last_row.tobytes())
    output = tmp_path / "out"
    streamq.quantize(tmp_path / "t.safetensors", output, to="safetensors", bits=2, group_size=128)
    ending = streamq.open(output)["w"][-2:].compute()
    shutil.rmtree(output)
    np.testing.assert_allclose(ending, [np.zeros(2**16), last_row], atol=2e-3)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "model-00001-of-00007.safetensors"]
)
def test_a_name_that_a_job_will_write_or_once_wrote_is_not_yet_its_own(
    name, restart, shared_model, tmp_path
):
    output = tmp_path / "out"
    streamq.quantize(shared_model, output, shard_size="100KB")
    assert (output / "model-00001-of-00007.safetensors").exists()
    interrupt(shared_model, output, restart=True)
    (output / name).write_text("mine")
    with pytest.raises(streamq.InputError, match=f"(?s)did not write.*{name}"):
        streamq.quantize(shared_model, output, restart=restart)
    assert (output / name).read_text() == "mine"


def test_a_file_that_comes_in_mid_run_is_not_replaced(shared_model, reference, tmp_path):
    mine = tmp_path / "out/tokenizer.json"
    with pytest.raises(streamq.InputError, match=r"(?s)did not write.*tokenizer"):
        streamq.quantize(shared_model, mine.parent, progress=lambda *_: mine.write_text("mine"))
    assert mine.rename(tmp_path / "kept").read_text() == "mine"
    result = streamq.quantize(shared_model, mine.parent)
    assert result.pieces_resumed == result.pieces
    assert contents(mine.parent) == contents(reference)


def test_a_linked_work_folder_is_never_tidied(shared_model, any_output, tmp_path):
    streamq.quantize(shared_model, any_output)
    mine = tmp_path / "scratch/job-1/log"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    (any_output / ".streamq-work").symlink_to(tmp_path / "scratch")
    with pytest.raises(streamq.InputError, match="is a link"):
        streamq.quantize(shared_model, any_output)
    with pytest.raises(streamq.InputError, match="is a link"):
        streamq.verify(any_output, source=shared_model, repair=True)
    assert mine.exists()


def test_a_job_runs_with_stderr_closed(shared_model, reference, tmp_path):
    command = [*COMMAND, "quantize", shared_model, tmp_path / "out", "--json"]
    printed = subprocess.check_output(["sh", "-c", '"$@" 2>&-', "sh", *command])
    assert json.loads(printed)["pieces"]
    assert contents(tmp_path / "out") == contents(reference)
