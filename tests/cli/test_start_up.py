"""Start-up is a good part of a small job, so a job loads and reads only what it uses."""

import re

from support.commands import run

import streamq
from streamq.engine.state import manifest

UNUSED = re.compile(
    r"streamq\.(budget|evaluation|forward|reports|releases|methods\.tune.*)"
    r"|streamq\.engine\.(audit|export|lazy_arrays)"
    r"|streamq\.engine\.runners\.(cluster|worker_check)"
    r"|streamq\.api\.(audit|quality|reporting|releas.*|updating)"
    r"|rich|torch|transformers|distributed|zarr|fsspec|huggingface_hub|gguf"
)


def test_a_plain_job_imports_nothing_of_other_jobs(shared_model, tmp_path):
    log = run("quantize", shared_model, tmp_path / "out", env={"PYTHONPROFILEIMPORTTIME": "1"})
    modules = re.findall(r"^import time:.*\| +(\S+)$", log.stderr, re.MULTILINE)
    assert "streamq.engine.job" in modules
    assert [name for name in modules if UNUSED.fullmatch(name)] == []


def test_a_rerun_decodes_the_manifest_once(shared_model, reference, monkeypatch):
    decode, calls = manifest.decode_manifest, []
    monkeypatch.setattr(manifest, "decode_manifest", lambda *a: calls.append(1) or decode(*a))
    assert streamq.quantize(shared_model, reference).already_finished
    assert len(calls) == 1
