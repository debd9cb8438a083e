"""A model's name and card, from wherever it is and however its README was saved."""

import pytest
from support.servers import WebServer, serving

from streamq import notices
from streamq.checkpoints.card import Card, read_card
from streamq.checkpoints.source import find_source

README = """---
license: other
license_name: ünï
language: [en, no]
tags:
\t- chat
version: 1.10
pipeline_tag: text-generation
base_model: Qwen/Qwen3-4B
---
# A title
---
"""
CARD = Card(
    "My-4B",
    license="other",
    license_name="ünï",
    pipeline_tag="text-generation",
    languages=("en", "no"),
    tags=("chat",),
    base_models=("Qwen/Qwen3-4B",),
    stated=(("version", "1.10"),),
)
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def card_of(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_bytes(data if isinstance(data, bytes) else data.encode())
    with notices.heard_by((told := []).append):
        return read_card(find_source(folder)), told


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_as_editors_save_it(encoding, line_end, tmp_path):
    data = README.replace("\n", line_end).encode(encoding)
    assert card_of(tmp_path / "My-4B", data) == (CARD, [])


@pytest.mark.parametrize("text", ["", "# Title\n---\nlicense: mit\n---\n", "---\n---\n"])
def test_no_front_matter_is_no_fault(text, tmp_path):
    assert card_of(tmp_path / "m", text) == (Card("m"), [])


@pytest.mark.parametrize(
    "text",
    [
        "---\nlicense: mit\ntags: [a\n---\n",
        "---\nlicense: mit\n",
        "---\n- license\n---\n",
        "---\nlicense: mit\nx: \0\n---\n",
        '---\nlicense: "\\UFFFFFFFF"\n---\n',
        f"---\nlicense: mit\nx: {'[' * 5000}\n---\n",
        f"---\nlicense: mit\n#{'x' * 2**20}\n---\n",
        "version https://git-lfs.github.com/spec/v1\nsize 5\n",
    ],
    ids=range(8),
)
def test_unreadable_front_matter_is_told(text, tmp_path):
    card, [told] = card_of(tmp_path / "m", text)
    assert card == Card("m")
    assert f"{tmp_path}/m/README.md cannot be read" in told


@pytest.mark.parametrize(
    "lines",
    [
        f"{BOMB}tags: *a60",
        "tags: &own [*own]",
        "tags: {a: b}",
        f"long: &long {'x' * 9000}\ntags: [{'*long, ' * 5000}]",
    ],
    ids=range(4),
)
def test_an_odd_value_costs_only_itself(lines, tmp_path):
    card, [told] = card_of(tmp_path / "m", f"---\nlicense: [mit, 2]\n{lines}\n---\n")
    assert card == Card("m", license="mit,2")
    assert "some of tags" in told


def test_values_stay_text_and_hold_no_paths(tmp_path):
    lines = [
        f"tags: !!python/object/apply:os.mkdir [{tmp_path}/made]",
        'license: "a\\0\\ud800"',
        "license_name: null",
        "model_name: /home/me/run-7",
        "base_model: ['C:\\me\\base', ./out/other/]",
    ]
    card, _ = card_of(tmp_path / "m", "\n".join(["---", *lines, "---"]))
    assert not (tmp_path / "made").exists()
    assert (card.license, card.license_name) == ("a\ufffd\ufffd", None)
    assert (card.stated, card.base_models) == ((("name", "run-7"),), ("base", "other"))


def test_names(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--an-owner--My-4B/snapshots/0123abcd"
    card, _ = card_of(snapshot, "")
    assert (card.name, card.hub_id) == ("My-4B", "an-owner/My-4B")
    card_of(folder := tmp_path / "My-4B", README)
    monkeypatch.chdir(folder)
    assert read_card(find_source(".")) == CARD
    for file, card in (("model.safetensors", CARD), ("X-1B-00001-of-00002.gguf", Card("X-1B"))):
        (folder / file).touch()
        assert read_card(find_source(file)) == card


def test_from_a_web_server(tmp_path):
    pytest.importorskip("aiohttp")
    for folder in ("My-4B", "owner/My-4B/resolve/main"):
        card_of(tmp_path / folder, README)
    with serving(server := WebServer(tmp_path)):
        url = f"http://127.0.0.1:{server.server_address[1]}"
        assert read_card(find_source(f"{url}/My-4B/")) == CARD
        assert read_card(find_source(f"{url}/owner/My-4B/resolve/main")) == CARD
        assert read_card(find_source(url)) == Card("model")
