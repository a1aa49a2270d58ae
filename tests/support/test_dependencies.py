import ast
import re
import sys
from importlib.metadata import packages_distributions

from helpers import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# `_typeshed` exists only for type checkers, and `tomllib` is standard from Python 3.11 on.
NEEDS_NO_INSTALL = {*sys.stdlib_module_names, "ckpttui", "_typeshed", "tomllib"}


def distribution_name(requirement):
    return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")


def imported_packages():
    for path in (ROOT / "ckpttui").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def test_every_third_party_package_that_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, each in project["optional-dependencies"].items() if name != "dev"]
    declared = {distribution_name(x) for each in (project["dependencies"], *extras) for x in each}
    providers = packages_distributions()
    imported = set(imported_packages()) - NEEDS_NO_INSTALL
    undeclared = [
        package
        for package in imported
        if declared.isdisjoint(map(distribution_name, providers.get(package, [package])))
    ]
    assert "textual" in imported and undeclared == []
