"""Generating the code between a region's two markers as a function, which the region's submodule calls.

So a region ends even if it fails, and Dynamo and export see one call, as they do of a marked module.
"""

import ast
import re

BEGIN, END = "begin", "end"
_BEGINS = re.compile(rf"(\w+)(?::.*)? = (.+)\({BEGIN!r}\)\s*$")


def with_functions(body: list[str]) -> list[str]:
    """Rewrite the `body` that FX has generated. A marker with no partner stays as it is."""
    lines = "".join(body).splitlines(keepends=True)
    try:
        variables = set.union(*_names(lines)[1:])
    except SyntaxError:  # it is coloured, and only for reading
        return body
    code: list[str] = []
    begun: list[tuple[re.Match[str], int, int]] = []  # each marker, with its place in `lines` and in `code`
    for place, line in enumerate(lines):
        if begin := _BEGINS.match(line):
            begun.append((begin, place, len(code)))
        elif begun and f"({END!r}, {begun[-1][0][1]})" in line:
            (name, marker), first, start = begun[-1][0].groups(), *begun.pop()[1:]
            used, made, freed = _names(lines[first + 1 : place])
            inputs, outputs = sorted((used & variables) - made), ", ".join(sorted(made - freed))
            code[start:] = [
                f"def {name}({', '.join(inputs)}):\n",
                *(f"    {inner}" for inner in code[start + 1 :]),
                f"    return [{outputs}]\n",
                f"[{outputs}] = {marker}({', '.join([name, *inputs])});  "
                f"{' = '.join([name, *sorted(freed - made)])} = None\n",
            ]
            continue
        code.append(line)
    return code


def _names(lines: list[str]) -> tuple[set[str], set[str], set[str]]:
    """The names in `lines`; those that are given a node's value; and those that are set to None."""
    used, made, freed = set[str](), set[str](), set[str]()
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, ast.Name):
            used.add(node.id)
        elif isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {target.id for target in targets if isinstance(target, ast.Name)}
            (freed if isinstance(node.value, ast.Constant) else made).update(names)
    return used, made, freed
