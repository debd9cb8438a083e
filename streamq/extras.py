"""The command that installs an extra into the environment that is running."""

import importlib.util
import shlex
import shutil
import sys

from streamq.errors import NEW_LINE, InputError

# As in pyproject.toml. Naming streamq[extra] would work only where it came from an index, and
# naming its origin could replace the code in the middle of a job.
REQUIREMENTS = {
    "quality": ("jinja2>=3.1.6", "pyarrow>=20", "torch>=2.6", "transformers>=5.21,<6"),
    "remote": ("aiohttp>=3.10", "requests>=2.32", "s3fs>=2025.2"),
}


def missing_extra(extra: str, need: str) -> InputError:
    command = f"{_installer()} {shlex.join(REQUIREMENTS[extra])}"
    return InputError(f"{need}. Install streamq's `{extra}` extra with:{NEW_LINE}  {command}")


def require_quality() -> None:
    missing = [name for name in ("torch", "transformers") if not importlib.util.find_spec(name)]
    if "transformers" not in missing and (found := _version("transformers")).startswith("4."):
        missing.append(f"a newer transformers than {found}")
    if missing:
        need = f"This command runs the model, and needs {' and '.join(missing)}"
        raise missing_extra("quality", need)


def _version(package: str) -> str:
    from importlib import metadata  # Slow to import.

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # A checkout on the path.
        return ""


def _installer() -> str:
    """The `pip` on PATH may be another environment's, and uv's environments have none."""
    python = shlex.quote(sys.executable)
    if importlib.util.find_spec("pip"):
        return f"{python} -m pip install"
    if shutil.which("uv"):
        return f"uv pip install --python {python}"
    return f"{python} -m ensurepip && {python} -m pip install"
