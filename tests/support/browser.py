"""Opens a page in headless Chromium, and says what a reader would see."""

import html
import json
import os
import re
import shutil
import subprocess

_PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, _PROGRAMS)), None)
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""
# The page allows no script of its own, so another one frames it and looks inside.
_FRAME = """<!doctype html><meta charset="utf-8"><script>
function look(frame) {
  const page = frame.contentDocument, all = (what, from = page) => [...from.querySelectorAll(what)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: Object.fromEntries(all("header, section").map(s => [s.id || "header", s.innerText])),
    tags: all("*").map(element => element.localName),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cells: Object.fromEntries(all("#bits, #error").map(map => [map.id, all("td[title]", map).map(
      cell => ({
        title: cell.title,
        text: cell.innerText,
        colour: frame.contentWindow.getComputedStyle(cell).backgroundColor,
        width: cell.getBoundingClientRect().width,
      }))])),
    boxes: all("svg g").filter(box => box.getBBox().height > 0).map(box => box.textContent),
  });
}
</script><pre></pre><iframe width="1200" src="%s" onload="look(this)"></iframe>"""


def seen(page):
    frame = page.with_name("frame.html")
    frame.write_text(_FRAME % html.escape(page.as_uri()))
    profile = f"--user-data-dir={page.with_name('profile')}"
    as_root = ["--no-sandbox"] * (os.geteuid() == 0)  # It will not start otherwise.
    command = [CHROMIUM, *_FLAGS.split(), *as_root, profile, frame.as_uri()]
    dump = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    return json.loads(html.unescape(re.search("<pre>(.*)</pre>", dump, re.DOTALL)[1]))
