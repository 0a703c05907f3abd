"""What a parser says of a source file: which lines are tests, which are settings, and whether the code changed."""

import ast
import functools
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from ctxagent.agent.proof.paths import suffix

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx")
_C_LIKE_SUFFIXES = (".c", ".h", ".cc", ".cpp", ".cxx", ".hpp", ".go", ".java", ".kt", ".cs")
_C_TOKEN = re.compile(
    r"""//(?!go:)[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`[^`]*`|\w+|[-+&|<>=]+|\S)""", re.S
)
_LONG_STRING = re.compile(r"(\"{3}|'{3}).*?\1", re.DOTALL)
_RUST_TEST = re.compile(rb"#\[\s*(cfg\(\s*(all\(\s*)?test\b|(\w+::)*(test|rstest|test_case)\b)")
_SETTINGS_SECTIONS = {
    "pyproject.toml": r"tool\.(pytest|coverage|tox|ruff|mypy|pyright|pylint|black|isort|poe|pdm\.scripts)\b",
    "setup.cfg": r"tool:pytest|coverage:|tox:|testenv|flake8|mypy|isort|pycodestyle",
    "Cargo.toml": r"test\]|(workspace\.)?lints|profile\.test",
}
_CARGO_SWITCH = re.compile(r"\s*(autotests|doctest|test|harness)\s*=")
_CHECKING_TARGET = re.compile(r"[\w-]*(test|check|lint)[\w-]*\s*:(?!=)")
_CMAKE_TEST = re.compile(r"(?im)^\s*(add_test|set_tests_properties|enable_testing|\w+_discover_tests)\s*\([^)]*\)")

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def inline_test_lines(path: str, text: str, other: str) -> set[int]:
    """Find the 0-based lines of a source file that are tests. `other` is the file on the patch's other side."""
    if suffix(path) == ".py":
        return set(_python_tests(text, other))
    if suffix(path) == ".rs":
        return set(_rust_tests(_root(".rs", text), with_docs="```" in text + other))
    if suffix(path) in _SCRIPT_SUFFIXES and "import.meta.vitest" in text:
        blocks = (node for node in _root(suffix(path), text).children if node.type == "if_statement")
        return {line for node in blocks if b"import.meta.vitest" in _text(node.children[1]) for line in _lines(node)}
    return set()


def settings_lines(path: str, text: str) -> set[int]:
    """Find the 0-based lines of a manifest or a build file that steer a test runner or a linter."""
    name, found, is_inside = posixpath.basename(path), set(), False
    if name == "CMakeLists.txt":
        return set(_lines_of_matches(text, _CMAKE_TEST.finditer(text)))
    for number, line in enumerate(text.split("\n")):
        if name in _SETTINGS_SECTIONS and line.startswith("["):
            is_inside = re.match(_SETTINGS_SECTIONS[name], line.lstrip("[ ")) is not None
        elif name in ("Makefile", "GNUmakefile", "justfile") and line[:1].strip():
            is_inside = _CHECKING_TARGET.match(line) is not None
        if is_inside or (name == "Cargo.toml" and _CARGO_SWITCH.match(line)):
            found.add(number)
    return found


def same_code(path: str, old: str, new: str) -> bool:
    """Whether two versions of a file are known to differ only in comments and layout."""
    if "#!" in (old[:2], new[:2]) and old.partition("\n")[0] != new.partition("\n")[0]:
        return False
    if suffix(path) == ".py":
        before, after = python_tree(old), python_tree(new)
        return before is not None and after is not None and ast.dump(before) == ast.dump(after)
    if suffix(path) in (".rs", *_SCRIPT_SUFFIXES):
        roots = _root(suffix(path), old), _root(suffix(path), new)
        return not any(root.has_error for root in roots) and list(_shape(roots[0])) == list(_shape(roots[1]))
    if suffix(path) in _C_LIKE_SUFFIXES:
        return list(filter(None, _C_TOKEN.findall(old))) == list(filter(None, _C_TOKEN.findall(new)))
    return False


def new_doctests(path: str, old: str, new: str) -> dict[str, str]:
    """The docstrings with examples of the Python functions and classes that only `new` has."""
    if suffix(path) != ".py" or ">>>" not in new:
        return {}
    known = _docstrings(python_tree(old))
    added = {name: node for name, node in _docstrings(python_tree(new)).items() if name not in known}
    return {name: str(node.value) for name, node in added.items() if node and ">>>" in str(node.value)}


def unchecking_lines(text: str) -> set[int]:
    """The lines of a Python script's functions and classes that neither assert nor exit, and so are under test."""
    tree = python_tree(text)
    definitions = (node for node in tree.body if isinstance(node, Definition)) if tree else ()
    return {
        n for node in definitions if not re.search(r"\bassert|exit\(", ast.unparse(node), re.I) for n in _span(node)
    }


def python_tree(source: str | bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source.removeprefix("\ufeff") if isinstance(source, str) else source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _lines_of_matches(text: str, matches: Iterable[re.Match[str]]) -> Iterator[int]:
    for found in matches:
        yield from range(text.count("\n", 0, found.start()), text.count("\n", 0, found.end()) + 1)


def _python_tests(text: str, other: str) -> Iterator[int]:
    if not re.search(r">>>|\bassert|TestCase", text + other):
        return
    # The project's Python may be newer than this one. And `ast`, unlike git, ends a line at a lone carriage return.
    if re.search(r"\r(?!\n)", text + other) or not (tree := python_tree(text)) or not python_tree(other):
        examples = (found for found in _LONG_STRING.finditer(text) if ">>>" in found[0])
        yield from _lines_of_matches(text, examples)
        return
    own, others, lines = _docstrings(tree), _docstrings(python_tree(other)), text.split("\n")
    # The docstring of a new or a deleted function cannot stand without it, and stays with the code.
    for name in own.keys() & others.keys():
        node = own[name]
        has_examples = any(side and ">>>" in str(side.value) for side in (node, others[name]))
        if node and has_examples and not lines[node.lineno - 1][: node.col_offset].strip("\ufeff \t"):
            yield from _span(node)
    for statement in tree.body:
        if _is_python_test(statement):
            yield from _span(statement)


def _is_python_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        is_case = node.name.startswith("Test") or any(ast.unparse(base).endswith("TestCase") for base in node.bases)
        return is_case and any(map(_is_python_test, node.body))
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        takes_nothing = [argument.arg for argument in node.args.args] in ([], ["self"])
        return node.name.lstrip("_").startswith("test") and takes_nothing and "assert" in ast.unparse(node)
    if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
        return any(isinstance(inner, ast.Assert) for inner in ast.walk(node))
    return False


def _docstrings(tree: ast.Module | None) -> dict[str, ast.Constant | None]:
    """Each definition's docstring, by its qualified name. The module's own name is empty."""
    found: dict[str, ast.Constant | None] = {}

    def visit(node: ast.AST, name: str) -> None:
        if isinstance(node, ast.Module | Definition):
            while name in found:  # As with a property's setter.
                name += "'"
            first = node.body[0].value if node.body and isinstance(node.body[0], ast.Expr) else None
            found[name] = first if isinstance(first, ast.Constant) and isinstance(first.value, str) else None
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                visit(child, f"{name}.{child.name}".lstrip(".") if isinstance(child, Definition) else name)

    if tree:
        visit(tree, "")
    return found


def _span(node: ast.stmt | ast.expr) -> range:
    first = min([node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", []))])
    return range(first - 1, node.end_lineno or node.lineno)


def _rust_tests(parent: "Node", *, with_docs: bool) -> Iterator[int]:
    attributes: list[Node] = []
    for node in parent.children:
        if node.type.endswith("comment"):
            if with_docs and node.child_by_field_name("doc") and _begins_its_line(node):
                yield from _lines(node)
        elif node.type == "attribute_item":
            attributes.append(node)
        else:
            if any(_RUST_TEST.match(_text(attribute)) for attribute in attributes):
                yield from range(attributes[0].start_point.row, _lines(node).stop)
            elif body := node.child_by_field_name("body"):
                yield from _rust_tests(body, with_docs=with_docs)
            attributes = []


def _begins_its_line(node: "Node") -> bool:
    before = node.prev_sibling
    return before is None or _lines(before).stop <= node.start_point.row


def _lines(node: "Node") -> range:
    end = node.end_point
    return range(node.start_point.row, end.row + 1 if end.column else end.row)


def _shape(root: "Node") -> Iterator[tuple[str, bytes]]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if not node.type.endswith("comment"):
            is_leaf = not node.children or "string" in node.type
            yield node.type, _text(node) if is_leaf else b""
            waiting += [] if is_leaf else node.children


def _text(node: "Node") -> bytes:
    return node.text or b""


def _root(file_suffix: str, text: str) -> "Node":
    return _parser(file_suffix).parse(text.encode()).root_node


@functools.cache
def _parser(file_suffix: str) -> "Parser":
    # Imported on use, because most runs never parse these languages.
    import tree_sitter_rust
    import tree_sitter_typescript
    from tree_sitter import Language, Parser

    if file_suffix == ".rs":
        return Parser(Language(tree_sitter_rust.language()))
    if file_suffix in (".ts", ".mts", ".cts"):
        return Parser(Language(tree_sitter_typescript.language_typescript()))
    return Parser(Language(tree_sitter_typescript.language_tsx()))
