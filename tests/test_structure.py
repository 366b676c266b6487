"""What keeps the package readable, where neither ruff nor import-linter can hold it."""

import ast
import re
from collections import Counter
from pathlib import Path

import torchtitan_monarch

PACKAGE = Path(torchtitan_monarch.__file__).parent
CHECKOUT = Path(__file__).parents[1]
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))
}
PUBLIC_CLASSES = [
    (path, node)
    for path, tree in TREES.items()
    for node in tree.body
    if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
]


def test_every_public_class_has_a_docstring():
    assert [(path, node.name) for path, node in PUBLIC_CLASSES if not ast.get_docstring(node)] == []


def test_no_two_public_classes_have_one_name():
    counts = Counter(node.name for _, node in PUBLIC_CLASSES)
    assert [(path, node.name) for path, node in PUBLIC_CLASSES if counts[node.name] > 1] == []


def annotations_at_boundaries(scope):
    """Yield those of the public functions and fields of a module or a class."""
    for node in scope.body:
        if isinstance(node, ast.AnnAssign) and isinstance(scope, ast.ClassDef):
            yield node.annotation
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield from annotations_at_boundaries(node)
        elif isinstance(node, ast.FunctionDef) and not re.match("_[a-z]", node.name):
            arguments = [each for each in ast.walk(node.args) if isinstance(each, ast.arg)]
            yield from filter(None, [node.returns, *(argument.annotation for argument in arguments)])


def test_no_boundary_is_any():
    """Data whose shape others decide, such as a framework's state, has an alias that says whose it is."""
    found = [
        (path, annotation.lineno)
        for path, tree in TREES.items()
        for annotation in annotations_at_boundaries(tree)
        if re.search(r"\bAny\b", ast.unparse(annotation))
    ]
    assert found == []


def test_only_the_methods_the_protocol_and_the_config_know_the_sync_methods():
    knowing = ("ft/methods/", "ft/protocol/", "config/", "adapters/titan/compat/keys_0_2.py")
    question = re.compile(
        r"is_per_step|semi_sync_method (==|!=|in|not in) ['(\[{]|methods\.(exact|diloco|local_sgd)\b"
    )
    asking = [path for path, tree in TREES.items() if question.search(ast.unparse(tree))]
    assert [path for path in asking if not path.startswith(knowing)] == []


def test_the_tour_names_files_and_functions_that_exist():
    text = (CHECKOUT / "CONTRIBUTING.md").read_text()
    paths = re.findall(r"`([\w/]+/(?:\w+\.(?:py|md))?)`", text)
    missing = [path for path in paths if not (PACKAGE / path).exists() and not (CHECKOUT / path).exists()]
    assert paths and missing == []

    stories = re.findall(r"`(\w+)\.(\w+)` in `([\w/]+\.py)`", text)
    assert len(stories) == 3
    for class_name, function, path in stories:
        (owner,) = [node for node in TREES[path].body if getattr(node, "name", None) == class_name]
        assert function in [getattr(node, "name", None) for node in owner.body]
