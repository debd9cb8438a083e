"""What every method promises. A new one is tested here as soon as it is listed."""

import pkgutil

import pytest
from generate_checkpoint import generate
from support.files import contents, manifest_of, raw_tensors
from support.interrupting import interrupt
from support.methods import TRIAL, options_of, trial_method
from support.plans import plan_of

import streamq
from streamq import defaults, methods
from streamq.api.planner import conversion_of
from streamq.containers.local_folder import LocalFolder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("methods") / "model", experts=4, num_experts_per_tok=2)


@pytest.fixture(scope="module", params=[*defaults.METHODS, TRIAL])
def options(request, source):
    with trial_method():
        yield options_of(request.param, source.parent)


@pytest.fixture(scope="module")
def unbroken(source, options):
    output = source.with_name(options["method"])
    streamq.quantize(source, output, workers=1, **options)
    return output


def test_every_module_is_listed():
    found = {module.name for module in pkgutil.iter_modules(methods.__path__)}
    assert found - {"method"} == defaults.METHODS.keys()


def test_the_plan_and_the_output_name_it(source, options, unbroken):
    plan, manifest = streamq.plan(source, **options), manifest_of(unbroken)
    assert plan.method == manifest["settings"]["method"] == options["method"]
    assert plan.fingerprint == manifest["fingerprint"]


def test_planning_reads_no_weight(source, options, monkeypatch):
    tensors = plan_of(source, **options).model.checkpoint.tensors.values()
    read, first = LocalFolder.read, min(tensor.offset for tensor in tensors)

    def headers_only(folder, span):
        assert not span.file.endswith(".safetensors") or span.offset < first
        return read(folder, span)

    monkeypatch.setattr(LocalFolder, "read", headers_only)
    assert streamq.plan(source, **options).pieces


def test_its_versions_are_in_the_fingerprint_and_its_stages_keep_apart(source, options):
    plan = plan_of(source, **options)
    assert plan.rounding.versions or options["method"] == "rtn"
    for name, version in plan.rounding.versions.items():
        assert plan.identity[f"the version of {name}"] == str(version)
    names = [stage.name for stage in conversion_of(plan).stages]
    assert len(set(names)) == len(names)


def test_it_changes_the_tensors_that_it_serves_and_no_others(source, options, unbroken, tmp_path):
    streamq.quantize(source, tmp_path / "rtn", method="rtn")
    plain, own = raw_tensors(tmp_path / "rtn"), raw_tensors(unbroken)
    plan, method = plan_of(source, **options), methods.method_named(options["method"])
    changed = [
        any(own[part.name] != plain[part.name] for part in tensor.parts)
        for tensor in plan.layout.tensors
    ]
    served = list(map(method.serves, plan.decisions))
    assert any(changed) == (options["method"] != "rtn")
    assert any(served) and not all(served)
    assert all(
        is_served for is_served, is_changed in zip(served, changed, strict=True) if is_changed
    )


def test_its_output_agrees_with_its_source(source, unbroken):
    found = streamq.verify(unbroken, source=source)
    assert found.ok and found.relative_error < 0.2


def test_a_job_resumes_to_the_same_bytes(source, options, unbroken, tmp_path):
    done = interrupt(source, tmp_path / "out", **options)
    assert streamq.quantize(source, tmp_path / "out", workers=1, **options).pieces_resumed == done
    assert contents(tmp_path / "out") == contents(unbroken)


def test_its_manifest_serves_as_a_recipe(source, options, unbroken):
    recipe = unbroken / "streamq-manifest.json"
    plan = streamq.plan(source, recipe=recipe, text=options.get("text"))
    assert plan.fingerprint == manifest_of(unbroken)["fingerprint"]


def test_it_works_under_a_budget(source, options, tmp_path):
    result = streamq.quantize(source, tmp_path / "out", bpw=4.6, group_size=64, **options)
    assert result.method == options["method"] and result.bits_per_weight <= 4.6


def test_it_refuses_what_it_has_no_use_for_before_reading_the_source(options):
    iters, cause = (0, "--iters 0") if options["method"] == "tune" else (3, "--text")
    with pytest.raises(streamq.InputError, match=cause):
        streamq.plan("nowhere", method=options["method"], iters=iters)
