"""Monkeypatches and private upstream names live in `patches/` folders, each with its reason and its end."""

import ast
import re
from pathlib import Path

import pytest

import torchtitan_monarch

PACKAGE = Path(torchtitan_monarch.__file__).parent
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
UPSTREAM = re.compile(
    r"(accelerate|monarch|torch|torchft|torchtitan|transformers|trl|tyro|torchtitan_monarch\..*\.upstream)(\.|$)"
)
PATCHING_CALLS = re.compile(r"(.*\.)?(mock\.patch(\.\w+)?|override_in|rebind)")
# The standard library documents these, despite the underscore.
DOCUMENTED = {"_asdict", "_exit", "_fields", "_make", "_replace", "_current_frames", "_getframe"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__") and name not in DOCUMENTED


def names_defined_in(trees):
    names = set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


OUR_NAMES = names_defined_in(TREES.values())


def upstream_imports(node):
    """Yield the local name and the full name of each thing that a statement imports from upstream."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        for alias in node.names:
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if UPSTREAM.match(full):
                yield alias.asname or alias.name.partition(".")[0], full


def patching_lines(code, module):
    """Return the lines of `code`, a part of `module`, that patch upstream or use a private name of it."""
    imported = {local for node in ast.walk(module) for local, _ in upstream_imports(node)}

    def is_upstream(node):
        return re.match(r"(vars\()?(\w*)", ast.unparse(node))[2] in imported

    def is_patch(node):
        match node:
            case ast.Attribute(attr=name) if is_private(name):
                return is_upstream(node) or name not in OUR_NAMES
            case ast.Subscript(ctx=ast.Store(), slice=key) if ast.unparse(node.value) == "sys.modules":
                return not isinstance(key, ast.Constant) or UPSTREAM.match(key.value)
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                return is_upstream(node)
            case ast.Call(func=ast.Name(id="setattr" | "vars"), args=[target, *_]):
                return is_upstream(target)
            case ast.Call(func=function):
                return PATCHING_CALLS.fullmatch(ast.unparse(function))
        return any(is_private(part) for _, full in upstream_imports(node) for part in full.split("."))

    return sorted({node.lineno for node in ast.walk(code) if is_patch(node)})


def is_explained(node):
    text = ast.get_docstring(node) or ""
    return all(re.search(f"^{start} ", text, re.MULTILINE) for start in ("Why:", "Remove when"))


@pytest.mark.parametrize(
    "code",
    [
        "import torch\ntorch.compile = print",
        "from torchtitan import trainer\nsetattr(trainer, 'time', None)",
        "import torch\nvars(torch).setdefault('name', 1)",
        "from torch.distributed._tools import anything",
        "import torch\ntorch._dynamo",
        "config._a_name_that_we_never_define",
        "sys.modules['torch.cuda'] = None",
        "mock.patch.object(a, 'b')",
    ],
)
def test_each_way_to_patch_is_noticed(code):
    tree = ast.parse(code)
    assert patching_lines(tree, tree) == [code.count("\n") + 1]


def test_only_the_patches_folders_patch():
    outside = [(path, tree) for path, tree in TREES.items() if "patches" not in path.parts]
    assert [f"{path}:{line}" for path, tree in outside for line in patching_lines(tree, tree)] == []


def test_each_patch_says_why_and_when_to_remove_it():
    """A module that is one patch says so in its own docstring. Any other does for each function and class."""
    modules = [(path, tree) for path, tree in TREES.items() if "patches" in path.parts]
    unexplained = [
        f"{path}:{statement.lineno}"
        for path, tree in modules
        if not is_explained(tree)
        for statement in tree.body
        if patching_lines(statement, tree)
        and not ast.unparse(statement).startswith("if TYPE_CHECKING:")
        and not (isinstance(statement, ast.FunctionDef | ast.ClassDef) and is_explained(statement))
    ]
    assert modules and unexplained == []
