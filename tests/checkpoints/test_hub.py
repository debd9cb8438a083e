"""Downloads by Hub id, with a stand-in for the Hub's client."""

from types import SimpleNamespace

import huggingface_hub
import pytest

from streamq.checkpoints.hub import Commit
from streamq.checkpoints.source import Source, download
from streamq.containers.local_folder import LocalFolder

pytestmark = pytest.mark.quick

PLANNED, LATER = "a" * 40, "b" * 40


@pytest.mark.parametrize("revision", [None, "dev"])
@pytest.mark.parametrize("head", [PLANNED, LATER], ids=["still", "moved"])
def test_the_planned_commit_is_fetched_wherever_its_branch_is(
    head, revision, monkeypatch, tmp_path
):
    fetched = []

    def snapshot_download(model, revision, allow_patterns, **_):
        fetched.append((revision, allow_patterns))
        return str(tmp_path / (revision if revision == PLANNED else head))

    info = SimpleNamespace(sha=head, siblings=[])
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: info)
    commit = Commit("owner/model", PLANNED)
    planned = Source(LocalFolder(tmp_path), hub_commit=commit, needs_download=True)
    local = download(planned, revision, ["model.safetensors"])
    assert (local.hub_commit, local.folder.locate()) == (commit, str(tmp_path / PLANNED))
    by_name = [(revision, ["config.json"])] * (head == PLANNED)  # So that it is found offline.
    assert fetched == [(PLANNED, ["model.safetensors"]), *by_name]
