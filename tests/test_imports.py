"""lint-imports checks the order of the packages. This also looks inside each."""

import graphlib
from pathlib import Path

import grimp
import pytest

import streamq

pytestmark = pytest.mark.quick


def test_there_is_no_import_cycle():
    """Imports in functions and under TYPE_CHECKING count too."""
    graph = grimp.build_graph("streamq", cache_dir=None)
    files = list(Path(streamq.__file__).parent.rglob("*.py"))
    assert len(graph.modules) == len(files), "a folder with no __init__.py would go unchecked"
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])), pytrace=False)
