"""The package's structure: its import order, its use of private torch APIs, and side effects."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import dcl_fast

ROOT = Path(dcl_fast.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
    if not path.name.startswith("__")
}
# Each may import only from itself and from those before it.
LAYERS = [
    *("torch_internals", "distributed", "seeding", "devices", "serialization", "python_state"),
    *("exchange", "integrations", "runs", "population", "data", "objective", "optim"),
    *("checkpoint", "execution", "training", "comparing", "vision", "bench", "cli"),
]
PRIVATE_ATTRIBUTES = re.compile(
    r"_(version|cdata|schema|metadata|parameters|buffers|modules|opt_called|\w*_hooks)"
)


def list_imports(tree):
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return [name for n in nodes for name in (n.module, *(f"{n.module}.{a.name}" for a in n.names))]


def test_imports_have_no_cycle_and_follow_the_layers():
    imports = {}
    for name, tree in MODULES.items():
        imported = set(list_imports(tree))
        imports[name] = {other for other in MODULES if f"dcl_fast.{other}" in imported}
        layers = [LAYERS.index(module.partition(".")[0]) for module in (name, *imports[name])]
        assert max(layers) == layers[0], name
    order = list(TopologicalSorter(imports).static_order())  # raises on a cycle
    assert order.index("training.loop") < order.index("training.trainer")


def test_private_torch_apis_are_used_in_one_module():
    uses = []
    for name, tree in MODULES.items():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        paths = [*list_imports(tree), *map(ast.unparse, attributes)]
        uses += [
            (name, path) for path in paths if re.match(r"torch[\w.]*\.(_[^_]|experimental)", path)
        ]
        uses += [
            (name, ast.unparse(node))
            for node in attributes
            if PRIVATE_ATTRIBUTES.fullmatch(node.attr) and ast.unparse(node.value) != "self"
        ]
    assert {name for name, _ in uses} == {"torch_internals"}, uses


def test_import_and_fit_change_no_process_wide_setting(tmp_path):
    program = """
import logging, sys, warnings, torch

def read_settings():
    backends = torch.backends
    flags = backends.cudnn.benchmark, backends.cudnn.enabled, backends.mkldnn.enabled
    state = torch.get_num_threads(), torch.get_rng_state().tolist(), sys.getprofile()
    return list(sys.path), logging.root.level, list(logging.root.handlers), flags, state

torch.optim.SGD([torch.zeros(1)])  # torch's own first use of its compiler extends sys.path
data = torch.utils.data.TensorDataset(torch.randn(8, 2), torch.randint(2, (8,)))
expected = read_settings()
del sys.argv[:]
import dcl_fast as dcl
for schedule in ("vmap", "threads"):
    dcl.Trainer(lambda: torch.nn.Linear(2, 2), 2, schedule=schedule).fit(data, data, 1)
assert read_settings() == expected
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    source = "\n".join(path.read_text() for path in ROOT.rglob("*.py") if "cli" not in path.parts)
    assert not re.search(r"sys\.(argv|path)\b", source)
