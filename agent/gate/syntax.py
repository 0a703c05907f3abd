"""A source file as the tokens that carry its meaning. Two files that differ only in formatting have the same ones."""

import ast
import io
import posixpath
import re
import tokenize
import tomllib
import warnings
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_sitter import Node

_LONGEST_PARSED = 2_000_000
_TREE_SITTER = dict.fromkeys([".js", ".jsx", ".mjs", ".cjs", ".tsx"], "tsx")
_TREE_SITTER |= dict.fromkeys([".ts", ".mts", ".cts"], "typescript") | {".rs": "rust"}
_LIKE_C = {".c", ".h", ".cc", ".cpp", ".cxx", ".hh", ".hpp", ".cu", ".java", ".cs", ".proto", ".go", ".json", ".jsonc"}


class Token(NamedTuple):
    """`lines` are the 0-based lines that it stands on."""

    text: str
    lines: range


def tokens_of(path: str, text: str) -> list[Token] | None:
    """Read a file by the rules of its language. None if the language is unknown, or the file breaks them."""
    suffix = posixpath.splitext(path)[1].lower()
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if len(text) > _LONGEST_PARSED or "\r" in text:  # A parser may count a lone one as a line's end.
        return None
    try:
        if suffix in (".py", ".pyi"):
            return _python(text)
        if suffix in _TREE_SITTER:
            return _tree_sitter(text, _TREE_SITTER[suffix])
        if suffix == ".toml":
            comments = [_comment(comment) for comment in re.findall(r"#.*", text)]
            return [Token(repr((tomllib.loads(text), comments)), _lines(text, 0))]
        if suffix in (".css", ".scss", ".less"):
            return list(_css(text))
        return list(_like_c(text, is_go=suffix == ".go")) if suffix in _LIKE_C else None
    except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError):
        return None


def _lines(text: str, first: int, unused_ends: int = 0) -> range:
    return range(first, first + text.count("\n") + 1 - unused_ends)


def _comment(text: str) -> str:
    return "".join(text.split())


# Python: the syntax tree, with the comments between its statements.


def _python(text: str) -> list[Token]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
    found = tokenize.generate_tokens(io.StringIO(text).readline)
    comments = deque(
        Token(_comment(each.string), range(each.start[0] - 1, each.start[0]))
        for each in found
        if each.type == tokenize.COMMENT
    )
    tokens: list[Token] = []

    def visit(node: ast.AST, first: int, last: int) -> None:
        first, last = getattr(node, "lineno", first + 1) - 1, getattr(node, "end_lineno", last + 1) - 1
        # An operator has no place of its own, so it may stand on any line of its parent.
        opening = range(first, first + 1 if hasattr(node, "lineno") else last + 1)
        while isinstance(node, ast.stmt) and comments and comments[0].lines.start < first:
            tokens.append(comments.popleft())
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            tokens.append(Token(f"docstring {node.value.value.split()}", range(first, last + 1)))
            return
        if isinstance(node, ast.Constant):
            tokens.append(Token(f"constant {node.value!r}", range(first, last + 1)))
            return
        tokens.append(Token(f"({type(node).__name__}", opening))
        for name, value in ast.iter_fields(node):
            for item in _with_imports_sorted(value) if isinstance(value, list) else [value]:
                if isinstance(item, ast.AST):
                    start = getattr(item, "lineno", first + 1) - 1
                    tokens.append(Token(f"{name}:", range(start, start + 1)))
                    visit(item, first, last)
                elif item is not None or isinstance(value, list):
                    tokens.append(Token(f"{name}={item!r}", range(last, last + 1) if name == "attr" else opening))
        tokens.append(Token(")", range(last, last + 1)))

    visit(tree, 0, 0)
    return [*tokens[1:-1], *comments]


def _with_imports_sorted(items: list[object]) -> list[object]:
    """Put each run of imports in one order, as a tool that sorts them would."""
    keyed, run = [], 0
    for item in items:
        is_import = isinstance(item, ast.Import | ast.ImportFrom | ast.alias)
        run += 0 if is_import else 2
        name = (
            str(sorted(ast.unparse(item).replace(",", "").split())) if isinstance(item, ast.AST) and is_import else ""
        )
        keyed.append(((run + is_import, name), item))
    return [item for _, item in sorted(keyed, key=lambda pair: pair[0])]


# JavaScript, TypeScript and Rust: the syntax tree, which makes brackets and separators redundant.

_SEPARATED = {
    *("arguments", "formal_parameters", "object", "object_pattern", "named_imports", "export_clause", "enum_body"),
    *("type_parameters", "type_arguments", "tuple_type", "object_type", "interface_body", "parameters", "use_list"),
    *("field_declaration_list", "field_initializer_list", "enum_variant_list", "match_arm", "array_expression"),
    *("where_clause", "struct_pattern", "ordered_field_declaration_list", "tuple_expression"),
}
_TRANSPARENT = {"parenthesized_expression", "parenthesized_type", "formal_parameters", "required_parameter"}
_LITERALS = {"string", "regex", "number", "string_literal", "raw_string_literal", "char_literal", "string_fragment"}


def _tree_sitter(text: str, language: str) -> list[Token] | None:
    import tree_sitter
    import tree_sitter_rust
    import tree_sitter_typescript

    is_rust = language == "rust"
    grammar = tree_sitter_rust.language() if is_rust else getattr(tree_sitter_typescript, f"language_{language}")()
    data = text.encode()
    root = tree_sitter.Parser(tree_sitter.Language(grammar)).parse(data).root_node
    tokens: list[Token] = []

    # A node's `parent` and its siblings take a search from the root, so they are handed down.
    def visit(node: "Node", parent: "Node", within: str = "") -> None:
        kind, first, last = node.type, node.start_point[0], node.end_point[0]
        is_head = parent.start_byte == node.start_byte
        if kind in _LITERALS or kind.endswith("comment") or not node.child_count:
            written = data[node.start_byte : node.end_byte].decode()
            is_quoted_key = kind == "string" and is_head and parent.type in ("pair", "property_signature")
            is_name = is_quoted_key and written[1:-1].isidentifier()
            if meant := written[1:-1] if is_name else _leaf(kind, written):
                tokens.append(Token(meant, _lines(written, first, written.endswith("\n"))))
            return
        children = _without_separators(node, is_rust=is_rust)
        if kind in ("use_list", "named_imports"):
            children.sort(key=lambda child: data[child.start_byte : child.end_byte])
        is_bare = kind in _TRANSPARENT and not (is_head and _guards_a_chain(node))
        is_bare |= kind == "block" and parent.type in ("closure_expression", "match_arm") and _is_one_expression(node)
        is_bare |= kind == "union_type" and children[0].type == "|"
        operator = children[1].type if kind == "binary_expression" else within if is_bare else ""
        is_bare |= kind == "binary_expression" and operator == within and operator in ("&&", "||", "??")
        if kind == "new_expression" and children[-1].type == "arguments" and not children[-1].named_child_count:
            children.pop()
        tokens.extend([] if is_bare else [Token(f"({kind}", range(first, first + 1))])
        for child in children:
            if not (is_bare and child.type in ("(", ")", "{", "}", "|")):
                visit(child, node, operator)
        tokens.extend([] if is_bare else [Token(f"{kind})", range(last, last + 1))])

    if root.has_error:
        return None
    for child in root.children:
        visit(child, root)
    return tokens


def _without_separators(node: "Node", *, is_rust: bool) -> list["Node"]:
    """Leave out the commas and semicolons that mean nothing. In `[a, , b]` and `for (;;)` they do."""
    children = node.children
    if node.type in ("array", "array_pattern", "token_tree") and len(children) > 3 and children[-3].is_named:
        return [*children[:-2], children[-1]] if children[-2].type == "," else children
    idle = [","] if node.type in _SEPARATED else []
    idle += [] if is_rust or node.type.startswith("for") else [";"]
    return [child for child in children if child.type not in idle]


def _guards_a_chain(brackets: "Node") -> bool:
    """Without its brackets, `(a?.b).c` would mean something else."""
    inner = brackets.named_children[0] if brackets.named_children else brackets
    return inner.type.startswith(("member_", "call_", "subscript_")) and b"?." in (inner.text or b"")


def _is_one_expression(block: "Node") -> bool:
    """rustfmt adds and removes the braces around such a body of a closure or of a match's arm."""
    return len(block.named_children) == 1 and not block.named_children[0].type.endswith("statement")


def _leaf(kind: str, written: str) -> str:
    if kind.endswith("comment"):
        return _comment(written)
    if kind == "jsx_text":
        return " ".join(written.split())
    if kind == "number":
        return re.sub(r"(?<=\.\d)0+$", "", re.sub(r"^\.", "0.", written.lower())).removesuffix(".0")
    if kind == "string":
        content = re.sub(r"\\(.)", lambda escape: escape[1] if escape[1] in "'\"" else escape[0], written[1:-1])
        return f"string {content}"
    return f"text {written}" if kind == "string_fragment" else written


# Other languages: their tokens. A line's end counts only where it ends a statement or a directive.

_C_TOKEN = re.compile(
    r"""(?P<comment>//(?:\\\n|[^\n])*|/\*.*?\*/)|(?P<space>(?:[^\S\n]|\\\n)+)|\n"""
    r'''|\w*R"(?P<fence>[^(\s"]{0,16})\(.*?\)(?P=fence)"|""".*?"""|`[^`]*`|\$?@\$?"(?:""|[^"])*"'''
    r"""|\w*"(?:\\.|[^"\\\n])*"|\w*'(?:\\.|[^'\\\n])*'|\d[\w.']*|\w+"""
    r"|\+\+|--|&&|\|\||->|::|<-|=>|\.\.\.|<<=?|##|[-+*/%&|^<>=!:]=|.",
    re.DOTALL,
)
_GO_ENDS_A_STATEMENT = re.compile(r"""[\w)\]}"'`]$|\+\+$|--$""")
_CSS_TOKEN = re.compile(r"""/\*.*?\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|//[^\n]*|\s+|[-\w.#%@$]+|.""", re.DOTALL)


def _like_c(text: str, *, is_go: bool) -> Iterator[Token]:
    line, last, in_directive = 0, "", False
    held: list[Token] = []  # Go needs no separator before a closing bracket.
    for found in _C_TOKEN.finditer(text):
        written = found[0]
        lines, line = _lines(written, line, written == "\n"), line + written.count("\n")
        if found["comment"]:
            yield Token(_comment(written), lines)
        elif is_go and (written in ";," or (written == "\n" and _GO_ENDS_A_STATEMENT.search(last))):
            held, last = held or [Token("," if written == "," else ";", lines)], ""
        elif written == "\n":
            yield from [Token("end of directive", lines)] if in_directive else []
            in_directive = False
        elif not found["space"]:
            yield from held if written not in ")}" else []
            # `#define F(x)` takes an argument, and `#define F (x)` does not.
            is_call = in_directive and last == "define" and text.startswith("(", found.end())
            yield Token(written + "(" if is_call else written, lines)
            held, last, in_directive = [], written, in_directive or written == "#"


def _css(text: str) -> Iterator[Token]:
    """A space counts between two parts of a selector or a value, as in `a :hover` and `1px -2px`."""
    parts = _CSS_TOKEN.findall(text)
    ends = [""] * (len(parts) + 1)
    for index in reversed(range(len(parts))):
        ends[index] = parts[index] if parts[index] in "{};" else ends[index + 1]
    line = 0
    for index, written in enumerate(parts):
        lines, line = _lines(written, line), line + written.count("\n")
        before, after = "".join(parts[max(0, index - 1) : index]), "".join(parts[index + 1 : index + 3]).lstrip()
        if written.isspace():
            loose = "{};,>+~" if ends[index] == "{" else "{};,:/!"
            is_beside_a_comment = before.startswith(("/*", "//")) or after.startswith(("/*", "//"))
            if not (before in f"{loose}(:" or after[:1] in f"{loose})" or is_beside_a_comment):
                yield Token(" ", range(lines.start, lines.start + 1))
        elif written[0] in "'\"":
            yield Token(f"string {written[1:-1]}", lines)
        elif written != ";" or not after.startswith("}"):
            yield Token(_comment(written), lines)
