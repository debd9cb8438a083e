"""A release's cards, plot and page, as their readers' parsers see them. The figures are made up."""

import ast
import os
import re
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from itertools import combinations
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support.browser import CHROMIUM, seen

from streamq.releases.card import card
from streamq.releases.commands import running, shell
from streamq.releases.comparison import comparison
from streamq.releases.labels import Box
from streamq.releases.listing import Listed, Listing
from streamq.releases.plot import PLOT, plot
from streamq.reports.markup import printable

GGUF = "Model-GGUF"
HOSTILE = "<img src=x onerror='a()'> | **b** `c` [d](e)\n---\n``` $(echo f) \\( &amp; #"
PIECES = [*"`|*_~#<>&![]()\\'\"$:;-+= \n\r\t\u202e\u2028é模", "```", "---", "1. ", "a", "&lt;"]
PIECES += ["<b>", "</svg>", "]]>", "\n---\n", "$(echo x)", "key: ", "www.a.example", "[a](b)"]
texts = st.lists(st.sampled_from(PIECES) | st.characters(min_codepoint=1), min_size=1, max_size=8)
texts = texts.map("".join).filter(str.strip)


def listed(label, bits, kl, target="gguf", **changes):
    folder = GGUF if target == "gguf" else f"Model-{label}"
    name = f"Model-{label}.gguf" if target == "gguf" else "model.safetensors"
    command = ["streamq", "quantize", "maker/Model", f"{folder}/", "--recipe", label]
    size = int(bits * 1e9)
    output = Listed(label, target, folder, [name], size, bits, "search", 1.5 / 2**bits, command)
    if kl is not None:
        scores = {"kl_standard_error": kl / 20, "top1_agreement": 1 / (1 + abs(kl) ** 0.5 / 2)}
        output = replace(output, kl_divergence=kl, **scores)
    return replace(output, **changes)


RELEASE = Listing(
    "Model",
    [
        listed("Q8_0", 8.5, 0.0009),
        listed("Q6_K", 6.56, 0.0041),
        listed("Q5_K_M", 5.7, 0.0102),
        listed("Q4_K_M", 4.89, 0.027),
        listed("Q4_K_S", 4.67, 0.033),
        listed("IQ4_XS", 4.42, 0.037),
        listed("Q3_K_M", 4.0, 0.09),
        listed("Q2_K", 3.16, 0.34),
        listed("MLX-4bit", 4.5, 0.048, "mlx"),
        listed("MLX-8bit", 8.5, 0.0011, "mlx"),
        listed("W4A16", 4.6, 0.041, "compressed-tensors"),
        listed("FP8", 8.9, 0.006, "compressed-tensors", notes=["Activations were not rounded."]),
    ],
    16 * 10**9,
    base_model="maker/Model",
    commit="0123456789abcdef" * 2,
    front_matter={
        "license": "apache-2.0",
        "language": ["en", "no", "zh-CN", "English"],
        "pipeline_tag": "text-generation",
        "tags": ["chat", "transformers", "FP8", "mlx", "1e3", "license:mit"],
    },
    owner="you",
    text="the built-in text",
    tokens=16384,
)


def having(*outputs, **changes):
    return replace(RELEASE, outputs=list(outputs), **changes)


def all_named(text):
    output = listed(text, 4, 0.1, folder=text, files=[text], mmproj=text, method=text, notes=[text])
    other = listed(text, 5, 0.01, "bf16", folder=f"{text}2", command=["streamq", text])
    keys = ("license", "license_name", "license_link", "language", "pipeline_tag", "tags")
    return Listing(text, [output, other], 1, text, text, dict.fromkeys(keys, text), text, text, 9)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.open = [], []
        self.feed(page)

    def handle_starttag(self, name, attributes):
        self.elements.append({**dict(attributes), "tag": name, "text": ""})
        if name not in ("img", "meta"):
            self.open.append(self.elements[-1])

    def handle_endtag(self, name):
        if name != "img":
            assert self.open.pop()["tag"] == name

    def handle_data(self, data):
        for element in self.open:
            element["text"] += data

    def all(self, name, key="text"):
        return [element[key] for element in self.elements if element["tag"] == name]

    def shape(self):
        return [e["tag"] for e in self.elements if e["tag"] not in ("a", "line")]


def rendered(listing, folder):
    text = card(listing, folder)
    body = text if folder is None else ModelCard(text).text
    return Parsed(MarkdownIt().enable(["table", "strikethrough"]).render(body))


def metadata(listing, folder=GGUF):
    return ModelCard(card(listing, folder)).data.to_dict()


def test_the_front_matter_is_the_sources_where_that_stays_true():
    assert metadata(RELEASE) == {
        "base_model": "maker/Model",
        "base_model_relation": "quantized",
        "language": ["en", "no", "zh"],
        "library_name": "gguf",
        "license": "apache-2.0",
        "pipeline_tag": "text-generation",
        "tags": ["gguf", "llama.cpp", "streamq", "chat"],
    }
    assert metadata(RELEASE, "Model-MLX-4bit")["library_name"] == "mlx"
    assert "compressed-tensors" in metadata(RELEASE, "Model-W4A16")["tags"]
    assert not any("base" in key for key in metadata(replace(RELEASE, base_model="/a/folder")))


@pytest.mark.parametrize(("mmproj", "task"), [(None, "text-generation"), ("m", "image-to-text")])
def test_a_gguf_sees_only_with_its_tower(mmproj, task):
    output = listed("Q8_0", 8, 0.1, mmproj=mmproj)
    listing = having(output, front_matter={"pipeline_tag": "image-to-text"})
    assert metadata(listing)["pipeline_tag"] == task


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (("MIT", "", "LICENSE"), ("mit", None, "LICENSE")),
        ((["mit", "gemma"], "", ""), (["mit", "gemma"], None, None)),
        (("gpl-2.0-or-later", "", ""), ("other", "gpl-2.0-or-later", None)),
        (("GPL-2.0+", "", "http://a.example"), ("other", None, None)),
        (
            ("other", "My Terms", "https://a.example/b"),
            ("other", "my-terms", "https://a.example/b"),
        ),
        (
            ("other", "", "My Terms.pdf"),
            ("other", None, "https://huggingface.co/maker/Model/blob/main/My%20Terms.pdf"),
        ),
    ],
)
def test_a_licence_is_valid_on_the_hub_and_never_another(source, expected):
    keys = ("license", "license_name", "license_link")
    listing = replace(RELEASE, commit=None, front_matter=dict(zip(keys, source, strict=True)))
    assert tuple(map(metadata(listing).get, keys)) == expected
    said = rendered(listing, GGUF).all("p")[-1]
    assert all(each in said for each in source if isinstance(each, str) and each != "other")


def test_the_table_has_every_output_by_size_and_marks_its_own():
    page = rendered(RELEASE, "Model-MLX-4bit")
    cells = page.all("td")
    assert cells[:6] == ["Q2_K", "GGUF", "2.94 GiB", "3.16", "0.34000 ± 0.01700", "77.4%"]
    assert cells[3::6] == sorted(f"{output.bits_per_weight:.2f}" for output in RELEASE.outputs)
    assert page.all("strong") == ["bold", "MLX-4bit"]
    assert page.all("img", "src") == [PLOT]
    assert "16,384 tokens of streamq's built-in text, which a model wrote" in "".join(page.all("p"))


@pytest.mark.parametrize(
    ("owner", "folder", "own", "other"),
    [
        ("you", GGUF, f"~/{GGUF}/blob/main/Model-Q2_K.gguf", "~/Model-FP8"),
        (None, GGUF, "./Model-Q2_K.gguf", ""),
        ("you", None, f"./{GGUF}/", "./Model-FP8/"),
    ],
)
def test_links(owner, folder, own, other):
    page = rendered(replace(RELEASE, owner=owner), folder)
    addresses = [each.replace("https://huggingface.co/you", "~") for each in page.all("a", "href")]
    links = dict(zip(page.all("a"), addresses, strict=True))
    assert (links["Q2_K"], links.get("FP8", "")) == (own, other)


@pytest.mark.parametrize(
    ("target", "changes", "expected"),
    [
        ("gguf", {}, "llama-cli -hf you/Model-GGUF:X\n"),
        ("gguf", {"mmproj": "mmproj-a.gguf"}, "llama-mtmd-cli -hf you/Model-GGUF:X\n"),
        ("gguf", {"files": ["a.gguf"], "mmproj": "b"}, "llama-mtmd-cli -m ./a.gguf --mmproj ./b"),
        ("gguf", {"files": ["a-mtp-X.gguf"]}, "llama-cli -m ./a-mtp-X.gguf"),
        ("mlx", {}, "mlx_lm.generate --model you/Model-X "),
        ("mlx", {"runtime": "mlx-vlm"}, "mlx_vlm.generate --model you/Model-X "),
        ("jang", {}, "load_jang_model(snapshot_download('you/Model-X'))"),
        ("compressed-tensors", {}, "vllm serve you/Model-X "),
        ("compressed-tensors", {"runtime": "transformers"}, "'text-generation', 'you/Model-X'"),
        ("auto-round", {"runtime": "vllm"}, "vllm serve you/Model-X "),
        ("bf16", {}, "'text-generation', 'you/Model-X'"),
        ("safetensors", {}, "streamq.open("),
    ],
)
def test_each_target_has_its_command(target, changes, expected):
    output = listed("X", 4, 0.1, target, **changes)
    runs, made = rendered(having(output), output.folder).all("pre")
    assert expected in runs
    assert made.split() == output.command


def test_a_tag_that_two_files_match_is_not_given_to_llama_cpp():
    runs = rendered(having(listed("Q4", 4, 0.1), listed("Q4-big", 5, 0.1)), GGUF).all("pre")[0]
    assert runs == "llama-cli -m ./Model-Q4.gguf\nllama-cli -m ./Model-Q4-big.gguf\n"


def test_an_unscored_release_says_why_and_has_no_scores():
    listing = having(listed("Q8_0", 8, None), unscored="It has no tokenizer.")
    assert plot(listing) is None
    for page in (rendered(listing, GGUF), rendered(listing, None), Parsed(comparison(listing))):
        assert "Nothing in this release was scored. It has no tokenizer." in page.all("p")
        assert "KL divergence" not in page.all("th")
        assert all(page.all("td"))
        assert not page.all("img") + page.all("svg")


@pytest.mark.parametrize("kl", [None, float("nan"), float("inf")])
def test_an_unscored_output_says_why(kl):
    listing = having(listed("A", 4, kl, notes=["Too odd."]), listed("B", 8, 0.1))
    for page in (rendered(listing, GGUF), Parsed(comparison(listing))):
        assert page.all("td").count("not scored") == 2
        assert re.fullmatch(r"A: Not scored\. .*Too odd\.", *page.all("li"))
    assert Parsed(plot(listing)).all("title")[1:] == ["B"]


@given(texts)
@example(HOSTILE)
def test_text_stays_text_in_a_card(text):
    listing, shown = all_named(text), printable(text)
    for folder, plain in ((text, "a b"), (None, None)):
        page = rendered(listing, folder)
        assert page.shape() == rendered(all_named("a b"), plain).shape()
        assert page.all("h1") == [shown]
        assert page.all("td")[::6] == [f"{shown} + mmproj" if folder else shown, shown]
        assert page.all("li") == [f"{shown}: {shown}"]
        assert shown in page.all("p")[-1]
        assert all(re.fullmatch(r"[\w%./:~-]+", address) for address in page.all("a", "href"))
    assert f"./{text}/".encode(errors="replace").decode() in map(unquote, page.all("a", "href"))
    assert shell(["streamq", text]) in page.all("pre")[-1].splitlines()
    data = metadata(listing, text)
    assert data["license"] == "other"
    assert re.fullmatch("[a-z0-9.-]+", data.get("license_name", "absent"))
    assert data["tags"][3:] == [shown] or re.fullmatch(r"[-+.\d_]+", text)


@given(texts)
@example(HOSTILE)
def test_text_stays_text_in_the_plot_and_the_page(text):
    listing, shown = all_named(text), printable(text)
    titles = ElementTree.fromstring(plot(listing)).findall("{*}circle/{*}title")
    assert [title.text for title in titles] == [shown, shown]
    page = Parsed(comparison(listing))
    assert page.shape() == Parsed(comparison(all_named("a b"))).shape()
    assert page.all("h1") + page.all("h3") + page.all("a") == [shown] * 5
    assert page.all("pre")[-1] == shell(["streamq", text])


@given(texts.filter(lambda text: not re.search("[\ud800-\udfff]", text)))
@example(HOSTILE)
@example("not UTF-8 \udcff")
def test_a_shell_and_python_read_a_name_back(text):
    line = shell(["printf", "%s", text])
    assert subprocess.check_output(["bash", "-c", line]) == os.fsencode(text)
    for target in ("bf16", "jang", "safetensors"):
        output = listed("X", 4, 0.1, target, folder=text)
        tree = ast.parse("\n".join(running(having(output), output, from_top=True).lines))
        assert f"./{text}" in [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant)]


@given(
    st.lists(
        st.tuples(st.integers(1, 20), st.floats(0, 16), st.floats(-1e-9, 30) | st.just(0)),
        min_size=1,
        max_size=12,
    )
)
@example([(20, 4, 0.1)] * 12)
@example([(4, 0, 0)])
def test_labels_are_apart_and_all_is_in_the_picture(cases):
    svg = ElementTree.fromstring(plot(having(*(listed("W" * n, b, kl) for n, b, kl in cases))))
    boxes = []
    for label in svg.findall("{*}text[@class='label']"):
        x, y = float(label.get("x")), float(label.get("y"))
        boxes.append(Box(x, y - 11, x + 7.23 * len(label.text), y + 3))
    assert len(boxes) == len(cases)
    dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.findall("{*}circle")]
    dots = [Box(x - 5, y - 5, x + 5, y + 5) for x, y in dots]
    assert not any(a.meets(b) for a, b in combinations(boxes, 2))
    assert not any(box.meets(dot) for box in boxes for dot in dots)
    width, height = int(svg.get("width")), int(svg.get("height"))
    assert all(0 < b.left < b.right < width and 0 < b.top < b.bottom < height for b in boxes + dots)


def test_the_axes_are_linear_and_logarithmic():
    listing = having(*(listed("X", bits, 10.0**-bits) for bits in (1, 2, 3)))
    dots = ElementTree.fromstring(plot(listing)).findall("{*}circle[{*}title]")
    for axis in ("cx", "cy"):
        first, second, third = (float(dot.get(axis)) for dot in dots)
        assert 0 < second - first == pytest.approx(third - second, abs=0.2)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_in_a_browser(tmp_path):
    page = tmp_path / "comparison.html"
    page.write_text(comparison(all_named(HOSTILE * 3)), encoding="utf-8")
    view = seen(page)
    assert list(view["text"]) == ["header", "outputs", "quality", "commands"]
    assert printable(HOSTILE) in view["text"]["outputs"]
    assert "img" not in view["tags"]
    assert view["overflow"] == 0
