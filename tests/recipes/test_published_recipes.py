"""Published recipes, planned at full size on checkpoints that are only headers."""

import json
import re

import pytest
import recipe_models
from support.commands import run_json
from support.plans import plan_of
from support.recipes import codecs_of, published, recipe_file

import streamq
from streamq import api


def generated(source, name, **options):
    return json.loads(plan_of(source, **options).files.generated[name])


@pytest.mark.slow
def test_every_axquant_record_is_honoured(tmp_path):
    source, path = (
        recipe_models.deepseek_v4_flash(tmp_path / "v4"),
        published("axquant-execution.json"),
    )
    plan = run_json("plan", source, "--recipe", path, "--memory", "512MiB", "--strict")
    assert plan["unmatched_rules"] == plan["fallbacks"] == []

    def essence(manifest):
        keys = "module_path", "bits", "group_size", "method", "fallback", "success"
        return sorted([record[key] for key in keys] for record in manifest["records"])

    done = generated(source, "axquant_quantizer_execution.json", recipe=path, emit="axquant")
    assert essence(done) == essence(json.loads(path.read_text()))
    assert len(done["records"]) == 33_492
    text = api.recipe(source, revision=None, strict=True, recipe=path).toml
    assert len(text.splitlines()) < 50
    assert codecs_of(source, recipe=recipe_file(tmp_path, text)) == codecs_of(source, recipe=path)


def test_every_mlx_override_is_honoured(tmp_path):
    source, path = recipe_models.step3p5_48_layers(tmp_path / "step"), published("mlx-mixed.json")
    overrides = {k: v for k, v in json.loads(path.read_text()).items() if isinstance(v, dict)}
    codecs = codecs_of(source, recipe=path, strict=True)
    assert {name: codec for name, codec in codecs.items() if codec != "copy"} == {
        name: f"affine-{own['bits']}-g{own['group_size']}" for name, own in overrides.items()
    }


@pytest.mark.parametrize("by_name", [False, True])
def test_the_jang_config_is_reproduced(by_name, tmp_path):
    source, path = recipe_models.nemotron_lightning(tmp_path / "n"), published("jang-config.json")
    given = json.loads(path.read_text())
    ours = generated(source, "jang_config.json", recipe="JANG_2L" if by_name else path)
    for config in (given, ours):
        # Of a stack, JANG names the expert that it read last, which depends on the source's shards.
        for entry in config["quantization"]["tensor_quantization_manifest"].values():
            entry["source_tensor"] = re.sub(r"experts\.\d+", "experts.N", entry["source_tensor"])
    differing = {
        key for key, value in ours["quantization"].items() if given["quantization"][key] != value
    }
    assert differing == {"method", "quantization_method", "quantization_backend"}
    assert len(ours["quantization"]["tensor_quantization_manifest"]) == 173
    assert ours["quantization"]["actual_bits"] == 3.73
    # It counts the files' headers too: about 100 kB that depend on the shards and their metadata.
    size = pytest.approx(given["runtime"]["total_weight_bytes"], abs=50_000)
    assert ours["runtime"] == given["runtime"] | {"total_weight_bytes": size}
    for section in () if by_name else ("chat", "tools", "reasoning", "capabilities", "mtp"):
        assert ours[section] == given[section]


def test_entries_for_dropped_layers_are_reported_as_such(tmp_path):
    source = recipe_models.nemotron_lightning(tmp_path / "n")
    unmatched = streamq.plan(source, recipe=published("jang-config.json"), to="mlx").unmatched_rules
    assert sum(rule.count for rule in unmatched) == 9
    assert all(re.match("mtp", rule.rule) and "prediction" in rule.dropped for rule in unmatched)
