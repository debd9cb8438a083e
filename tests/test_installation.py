"""What the packages hold, and what a user without an extra is told. See scripts/check-install."""

import shlex
import shutil
import sys
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.registry import _registry as known_filesystems
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

import streamq
from streamq import extras
from streamq.cli.main import main

ROOT = Path(__file__).parents[1]


def test_the_wheel_and_the_sdist_hold_the_package_and_no_strays(tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "streamq", checkout / "streamq", ignore=shutil.ignore_patterns("__pyc*"))
    package = {str(p.relative_to(checkout)) for p in checkout.rglob("[!.]*") if p.is_file()}
    assert {Path(name).suffix for name in package} == {
        ".py",
        ".toml",
        ".json",
        ".jsonl",
        ".css",
        ".typed",
    }
    beside = {".gitignore", "LICENSE", "README.md", "pyproject.toml"}
    for name in beside:
        shutil.copy(ROOT / name, checkout)
    for stray in ("out/model.safetensors", "streamq/__pycache__/kernel.nbi", "streamq/._sizes.py"):
        (checkout / stray).parent.mkdir(exist_ok=True)
        (checkout / stray).touch()

    (wheel,) = WheelBuilder(str(checkout)).build(directory=str(tmp_path), versions=["standard"])
    records = ("METADATA", "RECORD", "WHEEL", "entry_points.txt", "licenses/LICENSE")
    about = f"streamq-{streamq.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        assert set(archive.namelist()) == package | {f"{about}/{name}" for name in records}
        assert b"License-Expression: Apache-2.0" in archive.read(f"{about}/METADATA")

    (sdist,) = SdistBuilder(str(checkout)).build(directory=str(tmp_path))
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names == package | beside | {"PKG-INFO"}


def test_the_advice_names_the_packages_of_each_extra():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for_users = declared["optional-dependencies"].keys() - {"dev", "runtimes", "test"}
    assert {name: list(own) for name, own in extras.REQUIREMENTS.items()} == {
        name: declared["optional-dependencies"][name] for name in for_users
    }


@pytest.fixture
def bare(monkeypatch, shared_model, tmp_path):
    """No extra is installed, and `model` and `text` are at hand."""
    for name in ("aiohttp", "s3fs", "torch", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "fsspec.implementations.http", raising=False)
    for protocol in ("http", "https", "s3"):
        monkeypatch.delitem(known_filesystems, protocol, raising=False)
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(shared_model)
    Path("text").write_text("w1 w2 w3")


def advice(command):
    ending = CliRunner().invoke(main, command.split())
    assert ending.exit_code == 2, ending.output
    return ending.stderr


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("plan s3://bucket/model", "remote"),
        ("inspect http://127.0.0.1:1/model.safetensors", "remote"),
        ("quantize https://127.0.0.1:1/model out", "remote"),
        ("quantize model s3://bucket/out.zarr", "remote"),
        ("export s3://bucket/out.zarr out", "remote"),
        ("status s3://bucket/out.zarr", "remote"),
        ("verify s3://bucket/out.zarr", "remote"),
        ("report s3://bucket/out.zarr", "remote"),
        ("calibrate model imatrix.gguf", "quality"),
        ("eval model model --text text", "quality"),
        ("quantize model out --method tune --text text", "quality"),
        ("quantize model out --bpw 4 --text text", "quality"),
        ("plan model --text text", "quality"),
    ],
)
def test_a_missing_extra_gives_the_command_that_installs_it(command, extra, bare):
    expected = [sys.executable, "-m", "pip", "install", *extras.REQUIREMENTS[extra]]
    assert shlex.split(advice(command).splitlines()[-1]) == expected
    assert not Path("out").exists()


@pytest.mark.parametrize(("uv", "start"), [("/bin/uv", "uv pip install"), (None, "-m ensurepip")])
def test_an_environment_without_pip_gets_another_command(uv, start, bare, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setattr(shutil, "which", lambda _: uv)
    command = advice("plan s3://bucket/model").splitlines()[-1]
    assert start in command and sys.executable in command


def test_transformers_4_is_too_old(bare, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", pytest)
    monkeypatch.setattr(metadata, "version", lambda _: "4.57.1")
    assert "newer transformers than 4.57.1" in advice("calibrate model imatrix.gguf")


def test_another_protocol_names_its_own_package(bare, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "gcsfs" in (message := advice("plan gs://bucket/model")) and "extra" not in message


def test_the_hub_needs_no_extra(bare):
    assert fsspec.filesystem("hf", skip_instance_cache=True).protocol == "hf"
