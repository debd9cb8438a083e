"""IQ1, IQ2 and IQ3 from the options to the file, and sources in types that are only read."""

import gguf
import numpy as np
import pytest
from support.estimates import recognized
from support.files import contents
from support.ggml_numbers import round_trip
from support.gguf_sources import decoded, gguf_ready, tensors_in, write_hollow, write_imatrix
from support.interrupting import interrupt
from support.plans import plan_of, without_update

import streamq
from streamq.api import inspect
from streamq.codecs import CODECS
from streamq.codecs.ggml.read_only import READ_ONLY
from streamq.evaluation.output_files import read_output
from streamq.evaluation.outputs import open_output
from streamq.models.weights import read_values
from streamq.planning.settings import LOW_BIT_BUDGETS

UP = "blk.1.ffn_up_exps.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_ready(tmp_path_factory.mktemp("low") / "model", experts=16)


@pytest.fixture(scope="module")
def plain(source):
    streamq.quantize(source, source.parent / "plain.gguf", recipe="BF16")
    return source.parent / "plain.gguf"


def codecs(source, **options):
    return {t.name: t.codec for t in plan_of(source, to="gguf", **options).layout.tensors}


def needy(found):
    return {name for name, codec in found.items() if CODECS[codec].needs_importance}


@pytest.mark.parametrize(
    ("preset", "kind", "most"),
    [("IQ1_M", "IQ1_M", 0.5), ("iq2_m", "IQ2_S", 0.32), ("IQ3_XXS", "IQ3_XXS", 0.25)],
)
def test_a_preset_needs_no_imatrix_and_resumes(preset, kind, most, source, plain, tmp_path):
    whole, resumed = tmp_path / "whole/m.gguf", tmp_path / "resumed/m.gguf"
    assert streamq.quantize(source, whole, recipe=preset).method == "search"
    assert streamq.verify(whole, source=source).ok
    ours, exact = tensors_in(whole)[UP], decoded(tensors_in(plain)[UP])
    assert ours.tensor_type.name == kind
    assert np.linalg.norm(decoded(ours) - exact) < most * np.linalg.norm(exact)
    done = interrupt(source, resumed, recipe=preset)
    assert streamq.quantize(source, resumed, recipe=preset, workers=2).pieces_resumed == done
    assert contents(resumed.parent) == contents(whole.parent)


def test_a_type_without_its_importance_is_refused(source, plain, tmp_path):
    first_layer = tmp_path / "first.gguf"
    write_hollow(first_layer, "llama", {"blk.0.attn_q.weight": ("F16", (256, 256))})
    write_imatrix(tmp_path / "imatrix.gguf", first_layer)
    for given, options, cause in [
        (source, {"recipe": "IQ2_XS", "method": "rtn"}, "rtn estimates none"),
        (source, {"tensor_type": "ffn_up=iq1_s", "method": "rtn"}, "rtn estimates none"),
        (plain, {"recipe": "IQ2_XS"}, "no config.json"),
        (plain, {"recipe": "IQ2_XS", "method": "rtn"}, "no config.json"),
        (plain, {"recipe": "IQ2_XS", "imatrix": tmp_path / "imatrix.gguf"}, "no entry"),
    ]:
        with pytest.raises(streamq.InputError, match=f"needs importance.*{cause}.*imatrix"):
            streamq.quantize(given, tmp_path / "out.gguf", **options)
        assert not list(tmp_path.glob("out*"))
    assert codecs(plain, recipe="IQ3_S")[UP] == "ggml-iq3_s"


def test_an_imatrix_does_not_ruin_the_columns_that_it_found_idle(source, plain, tmp_path):
    importance = write_imatrix(tmp_path / "imatrix.gguf", plain)[UP][:, None]
    streamq.quantize(
        source, tmp_path / "m.gguf", recipe="IQ2_XS", imatrix=tmp_path / "imatrix.gguf"
    )
    exact = decoded(tensors_in(plain)[UP])
    ours = np.square(decoded(tensors_in(tmp_path / "m.gguf")[UP]) - exact)
    trusting, unguided = (
        np.square(
            [
                round_trip(CODECS["ggml-iq2_xs"], m, "F32", i[0]) - m
                for m, i in zip(exact, rows, strict=True)
            ]
        )
        for rows in (importance, importance**0)
    )
    assert ours.sum() < 0.95 * trusting.sum()
    assert (ours * importance).sum() < 0.3 * (unguided * importance).sum()


def test_prediction_layers_get_a_type_that_needs_no_importance(tmp_path):
    names = [f"blk.{layer}.ffn_up.weight" for layer in (0, 1)]
    tensors = dict.fromkeys(names, ("F16", (256, 256)))
    model = write_hollow(
        tmp_path / "m.gguf", "glm4moe", tensors, block_count=2, nextn_predict_layers=1
    )
    main = write_hollow(tmp_path / "main.gguf", "glm4moe", {names[0]: tensors[names[0]]})
    write_imatrix(tmp_path / "imatrix.gguf", main)
    found = codecs(model, recipe="IQ2_XS", imatrix=tmp_path / "imatrix.gguf")
    assert [found[name] for name in names] == ["ggml-iq2_xs", "ggml-iq3_s"]
    assert needy(codecs(model, bpw=2.3, imatrix=tmp_path / "imatrix.gguf")) == {names[0]}


def test_a_budget_goes_below_2_bits_only_with_importance(source, tmp_path):
    result = streamq.quantize(source, tmp_path / "m.gguf", bpw=1.8)
    assert 1.78 < result.bits_per_weight <= 1.8
    assert tensors_in(tmp_path / "m.gguf")[UP].tensor_type.name.startswith("IQ1")
    assert not needy(codecs(source, bpw=3, method="rtn"))
    with pytest.raises(streamq.InputError, match=r"can be met is --bpw 2\.6.*With --imatrix"):
        streamq.plan(source, to="gguf", bpw=1.8, method="rtn")


def test_the_estimate_serves_among_types_that_gain_nothing_by_it(source):
    assert codecs(source, recipe="Q8_0", tensor_type="ffn_up=iq2_xs")[UP] == "ggml-iq2_xs"
    assert (
        8.9 < streamq.plan(source, to="gguf", bpw=9, tensor_type="exps=q8_0").bits_per_weight <= 9
    )


def test_an_imatrix_is_not_blamed_where_a_budget_decides_only_the_ends(source, plain, tmp_path):
    write_imatrix(imatrix := tmp_path / "imatrix.gguf", plain)
    found = codecs(source, bpw=2.6, tensor_type="exps|attn=iq2_xs", imatrix=imatrix)
    assert found[UP] == "ggml-iq2_xs"


def test_another_job_in_the_output_is_named_as_the_obstacle(source, tmp_path):
    streamq.quantize(source, output := tmp_path / "m.gguf", recipe="Q8_0")
    for options in ({"bpw": 2}, {"recipe": "IQ2_M"}):
        with pytest.raises(streamq.InputError, match="--restart") as refusal:
            streamq.quantize(source, output, **options)
        assert "needs importance" not in str(refusal.value)
    assert "that the output holds" in streamq.plan(source, output, bpw=2.9).notes[0]
    streamq.quantize(source, output, bpw=2, restart=True)
    assert "that the output holds" not in streamq.plan(source, output, bpw=2).notes[0]


def test_a_file_of_copied_tensors_is_labelled_with_their_type(tmp_path):
    tensors = {f"blk.{n}.ffn_up.weight": ("TQ1_0", (256, 256)) for n in range(3)}
    file = write_hollow(tmp_path / "m.gguf", "llama", tensors, block_count=3)
    streamq.quantize(file, tmp_path / "out.gguf", bpw=1.7)
    found = gguf.GGUFReader(tmp_path / "out.gguf").fields["general.file_type"].contents()
    assert found == gguf.LlamaFileType.MOSTLY_TQ1_0
    rule = "blk.0.ffn_up=ggml-tq1_0"
    [warning] = [w for w in streamq.plan(file, to="gguf", rule=rule).warnings if "larger" in w]
    assert "repacked" not in warning


def test_a_budget_of_the_first_release_goes_on_without_the_iq_types(source, tmp_path, monkeypatch):
    output = tmp_path / "m.gguf"
    with monkeypatch.context() as patch:
        without_update(patch, LOW_BIT_BUDGETS)
        done = interrupt(source, output, bpw=2.9)
    assert streamq.quantize(source, output, bpw=2.9).pieces_resumed == done
    assert not any(t.tensor_type.name[:3] in ("IQ2", "IQ3") for t in tensors_in(output).values())
    assert needy(codecs(source, bpw=2.9))


@pytest.mark.parametrize("kind", READ_ONLY)
def test_a_type_that_is_only_read_is_a_source(kind, tmp_path):
    tensors = {"token_embd.weight": ("Q4_K", (2, 256)), "output.weight": (kind, (2, 256))}
    file = write_hollow(tmp_path / "m.gguf", "llama", tensors)
    assert not streamq.open(file)["output.weight"].any()
    assert read_output(file)
    streamq.quantize(file, tmp_path / "out.gguf", recipe="Q8_0")
    assert streamq.verify(tmp_path / "out.gguf", source=file).ok
    with pytest.raises(streamq.InputError, match="can only copy"):
        streamq.plan(file, to="gguf", rule=f"token_embd={READ_ONLY[kind].name}")


@pytest.mark.parametrize(("kind", "size"), [("Q2_0", 144), ("F8_E4M3", 512), ("IQ2_XS", 148)])
def test_inspect_names_the_type(kind, size, tmp_path):
    tensors = {"token_embd.weight": ("Q4_K", (2, 256)), "output.weight": (kind, (2, 256))}
    file = write_hollow(tmp_path / "m.gguf", "llama", tensors)
    found = {group.name: (group.dtype, group.bytes) for group in inspect(file).groups}
    assert found == {"token_embd.weight": ("Q4_K", 288), "output.weight": (kind, size)}


def test_eval_multiplies_by_the_scale_that_llama_cpp_does(source, plain, tmp_path):
    reader, writer = gguf.GGUFReader(plain), gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3moe")
    scales = np.float32(2.0) ** np.arange(16, dtype=np.float32)
    writer.add_block_count(2)
    for tensor in reader.tensors:
        values = decoded(tensor)
        writer.add_tensor(
            tensor.name, values / scales[:, None, None] if tensor.name == UP else values
        )
    writer.add_tensor(UP.replace("weight", "scale"), scales)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    model = recognized(source)
    read = open_output(tmp_path / "m.gguf", model)
    for weight in model.weights:
        if weight.expert == 5:
            assert (read(weight, None) == read_values(model.checkpoint.source.folder, weight)).all()
