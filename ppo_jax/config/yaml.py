"""This module reads and writes the YAML of configs, with PyYAML's safe loader and dumper.

It differs from `yaml.safe_load` in these ways:
- Numbers are read as people write them: `3e-4` is a float and `010` is ten. Dates and `1:30` are text.
- Keys are always text, so a behavior may be called `no` or `1`.
- Mistakes that YAML accepts in silence are errors, such as a duplicate key or `[1,024]`.
- The limits in `config.values` hold, counting every use of an alias.
"""

import itertools
import re
import unicodedata
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode
from yaml.composer import ComposerError
from yaml.parser import ParserError
from yaml.reader import ReaderError
from yaml.scanner import ScannerError

from ppo_jax.config.errors import missing_space_hint
from ppo_jax.config.values import Key, SettingError, SizeCounter, format_key, shorten

_TAG_PREFIX = "tag:yaml.org,2002:"
_STR, _NULL, _BOOL, _INT, _FLOAT, _MERGE, _SEQ, _MAP = (
    _TAG_PREFIX + name for name in ("str", "null", "bool", "int", "float", "merge", "seq", "map")
)
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INT_PATTERN = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+)\Z")
_FLOAT_PATTERN = re.compile(
    rf"(?:[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)
_MAX_DIGITS = 100
# Text pasted from a web page has spaces that look ordinary, and that YAML takes for letters.
_UNUSUAL_SPACE = re.compile(r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]")


class YamlError(Exception):
    """A YamlError says why a text is not acceptable YAML. `line` counts from 1, and is None if unknown."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def read_yaml(source: bytes | str) -> tuple[Any, dict[Key, int]]:
    """Returns the one document in `source` (None if it is empty), and the line of each of its keys."""
    try:
        loader = _Loader(source)
        if (document := loader.compose_only_document()) is None:
            return None, {}
        checker = _NodeChecker()
        return loader.construct_document(checker.check(document)), checker.lines
    except yaml.MarkedYAMLError as error:
        raise _explain_syntax_error(error, loader.open_bracket()) from None
    except ReaderError as error:
        raise YamlError(
            f"this is not YAML text ({error.reason}, at position {error.position}). Save it as UTF-8."
        ) from None
    except SettingError as error:
        raise YamlError(str(error)) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as "\UFFFFFFFF"
        raise YamlError(f"this is not valid YAML: {shorten(str(error))}.") from None


def write_yaml(data: Any) -> str:
    """Returns YAML that both `read_yaml` and `yaml.safe_load` read back as `data`."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


class _Loader(yaml.SafeLoader):
    """This loader has our rules for numbers, and stops parsing as soon as the text is past a limit."""

    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag in (_BOOL, _NULL, _MERGE)]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, source: bytes | str) -> None:
        super().__init__(source)
        self._size = SizeCounter()
        self._open_nodes: list[Any] = []  # the first event of each node that is being composed

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_key = isinstance(parent, MappingNode) and index is None
        self._size.add(depth=len(self._open_nodes), values=0 if is_key else 1)
        self._open_nodes.append(self.peek_event())
        node = super().compose_node(parent, index)
        self._open_nodes.pop()
        return node

    def compose_only_document(self) -> Node | None:
        """Works like `get_single_node`, but skips empty documents, which a stray `---` makes."""
        document = None
        while self.check_node():
            node: Any = self.get_node()
            if _is_empty(node):
                continue
            if document is not None:
                raise YamlError("a second YAML document starts here. Remove the `---` above.", _line(node))
            document = node
        return document

    def open_bracket(self) -> yaml.Mark | None:
        """Returns the position of the innermost `[` or `{` that has not been closed."""
        marks = [event.start_mark for event in self._open_nodes if getattr(event, "flow_style", False)]
        return marks[-1] if marks else None


class _Dumper(yaml.SafeDumper):
    """This dumper quotes any text that either `_Loader` or plain YAML 1.1 would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> SequenceNode:
        is_flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence(_SEQ, data, flow_style=is_flat)

    def represent_str(self, data: str) -> ScalarNode:
        # Only double quotes keep every kind of line break.
        return self.represent_scalar(_STR, data, style=None if data.isprintable() else '"')


for _class in (_Loader, _Dumper):
    _class.add_implicit_resolver(_INT, _INT_PATTERN, list("-+0123456789"))
    _class.add_implicit_resolver(_FLOAT, _FLOAT_PATTERN, list("-+.0123456789"))
_Loader.add_constructor(_INT, lambda _, node: int(node.value, 16 if "x" in node.value else 10))  # no octal
_Loader.add_constructor(_MERGE, lambda _, node: node.value)  # as a value, `<<` is text
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)


class _NodeChecker:
    """A _NodeChecker looks for mistakes in a document's nodes, before PyYAML constructs their values.

    Attributes:
        lines: The line of each key that it has seen.
    """

    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self._size = SizeCounter()

    def check(self, node: Node, key: Key = (), depth: int = 0) -> Node:
        """Returns the node to construct: a copy with its aliases expanded, and its keys tagged as text."""
        self._size.add(depth, node.value if node.tag == _STR else "")
        if isinstance(node, MappingNode) and node.tag == _MAP:
            return self._check_mapping(node, key, depth)
        if isinstance(node, SequenceNode) and node.tag == _SEQ:
            for left, right in itertools.pairwise(node.value):
                _refuse_split_number(left, right, key, right_pattern="0[0-9]{2}")
            items = [self.check(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
            return SequenceNode(_SEQ, items)
        if isinstance(node, ScalarNode):
            _refuse_unusual_space(node, node.value[:1] + node.value[-1:])
            if node.tag in (_INT, _FLOAT) and len(node.value) > _MAX_DIGITS:
                message = f"{format_key(key)} has over {_MAX_DIGITS} digits. Shorten or quote it."
                raise YamlError(message, _line(node))
            if _has_valid_tag(node):
                return node
        tag, where = shorten(node.tag.replace(_TAG_PREFIX, "!!")), format_key(key) or "the config"
        raise YamlError(f"the tag {tag} is not allowed on {where}. Write a plain value.", _line(node))

    def _check_mapping(self, node: MappingNode, key: Key, depth: int) -> MappingNode:
        for (_, value), (next_name, next_value) in itertools.pairwise(node.value):
            if _is_empty(next_value):
                _refuse_split_number(value, next_name, key, right_pattern="[0-9][-+0-9.eE]*")

        pairs: list[tuple[Node, Node]] = []
        merged_sections: list[Node] = []
        lines: dict[Key, int] = {}
        for name_node, value in node.value:
            name, line = name_node.value, _line(name_node)
            if not isinstance(name_node, ScalarNode) or "python/" in name_node.tag:
                raise YamlError("a key must be a plain name. Quote a value that has braces in it.", line)
            _refuse_unusual_space(name_node, name)
            self._size.add(depth, name, values=0)
            if name_node.tag == _MERGE:
                for section in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(section, MappingNode):
                        raise YamlError("`<<` merges sections. Give it the alias of one.", line)
                    merged_sections.append(self.check(section, key, depth + 1))
                continue
            full_key = (*key, name)
            if first_line := lines.get(full_key):
                where = "on one line" if first_line == line else f"on lines {first_line} and {line}"
                raise YamlError(f"{format_key(full_key)} is set twice, {where}. Keep one.", line)
            if node.flow_style and _is_empty(value) and (hint := missing_space_hint(name)):
                raise YamlError(f"`{shorten(name)}` is not a key with a value. {hint}", line)
            lines[full_key] = line
            pairs.append((ScalarNode(_STR, name), self.check(value, full_key, depth + 1)))
        self.lines |= lines

        # Several `<<` keys become one, since PyYAML's versions disagree on what a second one means.
        merge = ScalarNode(_MERGE, "<<"), SequenceNode(_SEQ, merged_sections)
        return MappingNode(_MAP, [merge, *pairs])


def _line(node: Node) -> int:
    return node.start_mark.line + 1


def _is_empty(node: Node) -> bool:
    return node.tag == _NULL and node.value == ""


def _has_valid_tag(node: ScalarNode) -> bool:
    """Returns whether the tag is a plain type that fits the text. RL Zoo's files have `!!float 1e5`."""
    if node.tag == _BOOL:
        return node.value.lower() in _Loader.bool_values
    if node.tag in (_INT, _FLOAT):
        return bool((_INT_PATTERN if node.tag == _INT else _FLOAT_PATTERN).match(node.value))
    return node.tag in (_STR, _NULL, _MERGE)


def _unusual_space_message(text: str) -> str | None:
    if space := _UNUSUAL_SPACE.search(text):
        return f"there is a {unicodedata.name(space[0]).lower()} here. Replace it with an ordinary space."
    return None


def _refuse_unusual_space(node: ScalarNode, text: str) -> None:
    """Raises if `text`, which is all or part of the node's, has an unusual space outside quotes."""
    if node.style is None and (message := _unusual_space_message(text)):
        raise YamlError(message, _line(node))


def _refuse_split_number(left: Node, right: Node, key: Key, right_pattern: str) -> None:
    """Raises for `[1,024]` and `{gravity: 9,81}`, where YAML takes the comma to separate two items."""
    if not (isinstance(left, ScalarNode) and isinstance(right, ScalarNode) and left.tag == _INT):
        return
    end, start = left.end_mark, right.start_mark
    has_only_comma_between = (end.line, end.index + 1) == (start.line, start.index)
    if has_only_comma_between and re.fullmatch(right_pattern, right.value):
        number = shorten(f"{left.value},{right.value}")
        raise YamlError(
            f"{format_key(key) or 'the config'} has {number}, which the comma splits in two. "
            "Write numbers like 0.99 and 1_024.",
            _line(left),
        )


def _explain_syntax_error(error: Any, open_bracket: yaml.Mark | None) -> YamlError:
    """Adds a hint to one of PyYAML's errors, chosen by the characters at its marks.

    `problem_mark` is where PyYAML stopped, and `context_mark` is the start of what it was reading.
    """
    mark = error.problem_mark
    text, character = mark.buffer, mark.buffer[mark.pointer]
    token_start = error.context_mark if isinstance(error, ScannerError) else None
    first_character = text[token_start.pointer] if token_start else None
    in_quotes = first_character in ("'", '"')
    in_brackets = isinstance(error, ParserError) and open_bracket is not None
    if token_start and not in_quotes and first_character not in ("|", ">"):
        mark = token_start  # a key with no colon is noticed only on a later line
    if character == "\t" and mark.line == error.problem_mark.line:
        return YamlError("YAML does not allow a tab here. Use spaces.", mark.line + 1)

    lines = text.lstrip("\ufeff").rstrip("\0").splitlines()[: mark.line + 1]
    lines_upward = list(enumerate(lines, start=1))[::-1]
    for number, line in lines_upward:
        if message := _unusual_space_message(line.split("#")[0]):
            return YamlError(message, number)
    if character == "`" and not in_quotes:
        return YamlError("a backtick is Markdown, not YAML. Remove it.", mark.line + 1)

    problem = error.problem
    hint = "Check the indentation, and put text with special characters in quotes."
    if isinstance(error, ComposerError):  # an alias with no anchor, or an anchor that is defined twice
        problem = ", ".join(filter(None, [error.context, problem]))
    elif first_character == '"' and re.search(r"\\[xuU]?\Z", text[: mark.pointer]):
        hint = "Put text with backslashes in single quotes."
    elif opening := token_start if in_quotes else open_bracket if in_brackets else None:
        hint = f"Check the bracket or quote that opens on line {opening.line + 1}."
    elif character == ":" or error.context_mark:
        # `key:value` is text that runs on over the following lines, so PyYAML stops further down.
        for number, line in lines_upward:
            code = line.split(" #")[0].strip()
            if ": " not in code and (space_hint := missing_space_hint(code)):
                return YamlError(f"`{shorten(code)}` is not a key with a value. {space_hint}", number)
    return YamlError(f"this is not valid YAML: {shorten(problem, 100)}. {hint}", mark.line + 1)
