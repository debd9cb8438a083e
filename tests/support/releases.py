"""A small model to release, and the changes that makers make to one."""

import contextlib
import os
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import safetensors
from safetensors.numpy import save_file

from streamq.containers.local_folder import LocalFolder
from support.files import NUMPY, contents, edit_json
from support.gguf_sources import gguf_ready

CARD = "---\nlicense: apache-2.0\nlanguage: [en]\npipeline_tag: text-generation\n---\n# Tiny\n"
EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"


def to_release(folder, **sizes):
    source = gguf_ready(folder / "Tiny-MoE", **{"shard_size": 1_500_000} | sizes)
    (source / "README.md").write_text(CARD)
    (source / "LICENSE").write_text("The terms.\n")
    fix_template(source, "{% for m in messages %}{{ m.content }}{% endfor %}")
    return source


def copy_of(source, folder):
    return shutil.copytree(source, folder / source.name)


def fix_template(
    source, template="{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}" + " " * 99
):
    edit_json(source / "tokenizer_config.json", lambda c: c.update(chat_template=template))


def change_weight(source, name=EXPERT, factor=-1.5):
    """Only its own shard is written."""
    for file in source.glob("*.safetensors"):
        if name in (stored := dict(safetensors.deserialize(file.read_bytes()))):
            tensors = {
                key: np.frombuffer(t["data"], NUMPY[t["dtype"]]).reshape(t["shape"]).copy()
                for key, t in stored.items()
            }
            tensors[name] = (tensors[name].astype(np.float32) * factor).astype(tensors[name].dtype)
            save_file(tensors, file)
            return file
    raise KeyError(name)


def hub_contents(hub):
    """Of every repository's main branch, by the paths that the files have in a release."""
    return {
        f"{id.partition('/')[2]}/{name}": path.read_bytes()
        for id, repo in hub.repos.items()
        for name, path in repo.tree().items()
        if name != ".gitattributes"
    }


def repositories(release):
    return {name: data for name, data in contents(release).items() if "/" in name}


def bytes_in(folder):
    """By the files' lengths, so a file with holes counts whole. Files may go meanwhile."""
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(f"{root}/{name}").st_size
    return total


@contextlib.contextmanager
def counted_reads(source):
    """Gives a Counter of the bytes read from its weight files, by the stage that was shown."""
    counts, stage, read = Counter(), [""], LocalFolder.read

    def counting(folder, span):
        if folder.root == source and span.file.endswith(".safetensors"):
            counts[stage[0]] += span.size
        return read(folder, span)

    with mock.patch.object(LocalFolder, "read", counting):
        yield counts, lambda name, *_: stage.__setitem__(0, name)
