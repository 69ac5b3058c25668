"""The package layout: imports point one way, and none is hidden in a string."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    {"kernels"},
    {"core"},
    {"backends"},
    {"io"},
    {"solvers"},
    {"environments"},
    {"estimators"},
    {"learners"},
    {"casino"},
    {"api"},
    {"exact"},
    {"plots"},
    {"cli"},
    {"__init__", "__main__"},
]
# Public methods whose implementation is in a later layer. Each import must be lazy.
UPWARD_IMPORTS = {
    ("fastmc.core.mdp", "fastmc.environments.gymnasium_mdp"),
    ("fastmc.core.mdp", "fastmc.environments.logs.counts"),
    ("fastmc.core.mdp", "fastmc.io.mdp_writer"),
    ("fastmc.core.results.base", "fastmc.plots"),
    ("fastmc.casino.chart", "fastmc.plots"),
    ("fastmc.casino.counting", "fastmc.plots"),
}
# These import an optional library, or a module that a user's function names.
DYNAMIC_IMPORTERS = {"fastmc.core.checks", "fastmc.environments.simulator.references"}


def parse_modules(package):
    for path in sorted((ROOT / package).rglob("*.py")):
        yield path.relative_to(ROOT).with_suffix("").parts, ast.parse(path.read_text("utf-8"))


def list_imports(package):
    """Yield (importing module, imported module, is lazy) for each import in `package`."""
    for parts, tree in parse_modules(package):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from ((".".join(parts), x.name, node.is_lazy) for x in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = [*parts[: -node.level or 0], *filter(None, (node.module or "").split("."))]
                for alias in node.names:
                    path = ROOT.joinpath(*base, alias.name)
                    is_module = alias.name in {x.stem for x in path.parent.glob("*")}
                    yield ".".join(parts), ".".join(base + [alias.name] * is_module), node.is_lazy


def list_internal_imports():
    """Return the imports within fastmc, other than the command line's of the public names."""
    return [
        (importer, imported, is_lazy)
        for importer, imported, is_lazy in list_imports("fastmc")
        if imported.startswith("fastmc.")
        or (imported == "fastmc" and not importer.startswith("fastmc.cli."))
    ]


def test_layers_are_imported_only_by_later_ones():
    indices = {name: index for index, names in enumerate(LAYERS) for name in names}

    def get_layer(module):
        return indices[f"{module}.__init__".split(".")[1]]

    upward = {x for x in list_internal_imports() if get_layer(x[1]) > get_layer(x[0])}
    assert {(importer, imported) for importer, imported, _ in upward} == UPWARD_IMPORTS
    assert all(is_lazy for *_, is_lazy in upward)


def test_packages_have_no_import_cycle_at_any_depth():
    graph = defaultdict(set)
    for importer, imported, _ in list_internal_imports():
        if (importer, imported) not in UPWARD_IMPORTS:
            first, second = importer.split("."), [*imported.split("."), "__init__"]
            depth = next(
                k for k, (a, b) in enumerate(zip(first, second, strict=False), 1) if a != b
            )
            graph[".".join(first[:depth])].add(".".join(second[:depth]))
    assert len(graph) > 100
    TopologicalSorter(graph).prepare()  # Raises CycleError, with the cycle.


def test_api_imports_no_kernel():
    imports = list_internal_imports()
    assert [x for x in imports if x[0].startswith("fastmc.api") and ".kernels" in x[1]] == []


def test_modules_are_not_imported_by_string():
    importers = {
        ".".join(parts)
        for parts, tree in parse_modules("fastmc")
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).endswith(("import_module", "__import__"))
    }
    assert importers <= DYNAMIC_IMPORTERS


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("fastmc", {"tests", "benchmarks", "problems", "examples"}),
        ("problems", {"tests", "benchmarks"}),
        ("tests", {"benchmarks"}),
        ("benchmarks", {"tests"}),
    ],
)
def test_tests_and_benchmarks_share_only_problems(package, forbidden):
    assert [x for x in list_imports(package) if x[1].partition(".")[0] in forbidden] == []
