"""A function for TorchTitan 0.3 is found by its name, so the source is checked here, on either release."""

import ast
from pathlib import Path

from torchtitan_monarch.adapters.titan import installed

ADAPTER = Path(installed.__file__).parent
TWINS = ADAPTER / "compat" / "titan_0_3"


def functions_in(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]


def test_each_replaced_function_has_a_namesake_with_the_same_arguments():
    marked = [
        (function, decorator.args[0].value)
        for path in ADAPTER.parents[1].rglob("*.py")
        if "replaced_on_0_3(" in path.read_text()
        for function in functions_in(path)
        for decorator in function.decorator_list
        if "replaced_on_0_3(" in ast.unparse(decorator)
    ]
    assert marked
    for function, module in marked:
        twins = {twin.name: twin for twin in functions_in(TWINS / f"{module}.py")}
        assert [each.arg for each in twins[function.name].args.args] == [
            each.arg for each in function.args.args
        ]
