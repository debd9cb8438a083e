"""What a tower changes in a job: its files, its rules, and older jobs that had none."""

import json
import subprocess

import pytest
from large_families import saved
from support.current_llama_cpp import needs_current_llama_cpp
from support.files import contents, edit_json, flip_bit
from support.interrupting import interrupt
from support.plans import plan_of, without_update
from tiny_gguf_models import write_tokenizers

import streamq
from streamq.planning.settings import WITH_TOWER

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe the shape in this image, and its color."
each_output = pytest.mark.parametrize("name", ["mlx", "m.gguf"])


@pytest.fixture
def source(tmp_path):
    _, folder = saved(tmp_path / "source", write_tokenizers(tmp_path), "qwen3_vl")
    settings = dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def tower_codecs(source, **options):
    decisions = plan_of(source, **options).decisions
    return {d.codec.name for d in decisions if d.tensor.in_tower and not d.tensor.refusal}


def test_the_mmproj_lies_beside_the_file_and_is_repaired(source, tmp_path):
    streamq.quantize(source, output := tmp_path / "out/m.gguf")
    good = contents(output.parent)
    assert set(good) == {"m.gguf", "mmproj-m.gguf", "m.gguf.streamq-manifest.json"}
    flip_bit(output.with_name("mmproj-m.gguf"), 8 * (len(good["mmproj-m.gguf"]) - 100))
    assert streamq.verify(output, source=source, repair=True).repaired
    assert contents(output.parent) == good
    output.unlink()  # That is how people start again.
    assert not streamq.quantize(source, output).already_finished
    streamq.quantize(source, output, text_only=True, restart=True)
    assert not output.with_name("mmproj-m.gguf").exists()


def test_a_user_s_own_mmproj_is_left_alone(source, tmp_path):
    (own := tmp_path / "mmproj-m.gguf").write_text("mine")
    with pytest.raises(streamq.InputError, match=r"mmproj-m\.gguf exists.*--text-only"):
        streamq.quantize(source, tmp_path / "m.gguf")
    streamq.quantize(source, tmp_path / "m.gguf", text_only=True)
    assert own.read_text() == "mine"


@pytest.mark.parametrize(
    ("to", "options", "codec"),
    [
        ("mlx", {"bits": 3}, "copy"),
        ("mlx", {"recipe": "mixed_2_6"}, "copy"),
        ("mlx", {"bpw": 24}, "copy"),
        ("mlx", {"rule": "role:tower=affine-8-g32"}, "affine-8-g32"),
        ("gguf", {"recipe": "Q4_0", "tensor_type": "ffn_down=q8_0"}, "copy"),
        ("gguf", {"rule": "role:tower=Q8_0"}, "ggml-q8_0"),
    ],
)
def test_only_a_rule_that_is_meant_for_it_quantizes_a_tower(to, options, codec, source):
    assert tower_codecs(source, to=to, **options) == {codec}


@pytest.mark.parametrize("to", ["mlx", "gguf"])
def test_a_tower_that_does_not_fit_its_config_is_dropped_with_the_cause(to, source):
    edit_json(source / "config.json", lambda config: config["vision_config"].update(depth=2))
    assert not tower_codecs(source, to=to)
    assert any("cannot be kept, since it lacks" in w for w in streamq.plan(source, to=to).warnings)


@each_output
def test_an_older_job_goes_on_without_it(name, source, monkeypatch, small_pieces, tmp_path):
    whole, broken = tmp_path / "whole" / name, tmp_path / "broken" / name
    with monkeypatch.context() as patch:
        without_update(patch, WITH_TOWER)
        streamq.quantize(source, whole)
        done = interrupt(source, broken)
    assert streamq.quantize(source, broken).pieces_resumed == done
    assert contents(broken.parent) == contents(whole.parent)
    assert streamq.quantize(source, whole, text_only=True).already_finished


@each_output
def test_a_store_exports_the_same_files(name, source, tmp_path):
    to = "gguf" if "gguf" in name else "mlx"
    streamq.quantize(source, direct := tmp_path / "direct" / name)
    streamq.quantize(source, tmp_path / "store.zarr", to=to)
    streamq.export(tmp_path / "store.zarr", exported := tmp_path / "exported" / name)
    assert contents(exported.parent) == contents(direct.parent)


def test_the_folder_is_a_source_again(source, tmp_path):
    streamq.quantize(source, tmp_path / "out", bits=8)
    result = streamq.quantize(tmp_path / "out", tmp_path / "again", bits=4)
    assert any("not part of the text model" in warning for warning in result.warnings)


@pytest.fixture(scope="module")
def red_disc(tmp_path_factory):
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((96, 96, 416, 416), fill="red")
    image.save(file := tmp_path_factory.mktemp("image") / "disc.png")
    return file


@needs_current_llama_cpp
def test_smolvlm_sees_in_llama_cpp(red_disc, tmp_path):
    streamq.quantize(SMOLVLM, tmp_path / "m.gguf", recipe="Q8_0")
    command = ["llama-mtmd-cli", "-m", "m.gguf", "--mmproj", "mmproj-m.gguf", "--image", red_disc]
    command += ["-p", QUESTION, "-n", "24", "--temp", "0", "-t", "2"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    print(said)
    assert "red" in said.lower()
    assert "circ" in said.lower()


@pytest.mark.slow
def test_smolvlm_sees_in_mlx_vlm(red_disc, tmp_path):
    import mlx.core as mx
    import mlx_vlm

    streamq.quantize(SMOLVLM, tmp_path / "out", bits=8)
    model, processor = mlx_vlm.load(str(tmp_path / "out"))
    model.set_dtype(mx.float32)
    processor.image_processor.do_image_splitting = False
    prompt = mlx_vlm.apply_chat_template(processor, model.config, QUESTION, num_images=1)
    said = mlx_vlm.generate(model, processor, prompt, [str(red_disc)], max_tokens=24).text
    print(said)
    assert "red" in said.lower()
    assert "circ" in said.lower()
