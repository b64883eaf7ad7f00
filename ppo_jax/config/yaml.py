"""Reads and writes the YAML of configs, with ruamel.yaml.

It reads YAML 1.2 with merge keys, and differs from a plain safe load in these ways:
- `yes`, `no`, `on` and `off` are booleans, as in the files of ML-Agents and RL Zoo. Dates are text.
- Keys are always text, so a behavior may be called `no` or `1`.
- Mistakes that YAML accepts in silence are errors, such as `[1,024]`.
- The limits in `config.values` hold, counting every use of an alias.
"""

import contextlib
import io
import itertools
import re
import sys
import unicodedata

from pydantic import JsonValue
from ruamel.yaml import YAML, AliasEvent, MappingNode, Node, NodeEvent, ScalarNode, SequenceNode
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.parser import ParserError
from ruamel.yaml.reader import ReaderError
from ruamel.yaml.representer import SafeRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scanner import ScannerError
from ruamel.yaml.tag import Tag

from ppo_jax.config.errors import missing_space_hint
from ppo_jax.config.values import Key, SettingError, SizeCounter, format_key, shorten

_TAG_PREFIX = "tag:yaml.org,2002:"
# ruamel.yaml gives these another type than stored configs, and the files of other trainers, mean by them.
_RETYPED = {
    "bool": re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF"),
    "float": re.compile(r"[-+]?\.\d+[eE]\d+"),
    "str": re.compile(r"=|\d{4}-.*|[-+]?0[ob].*|.*((?<!\d)_|_(?!\d)).*"),  # dates, 0o17, a stray underscore
}
_MAX_DIGITS = 100
# Text pasted from a web page has spaces that look ordinary, and that YAML takes for letters.
_UNUSUAL_SPACE = re.compile(r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]")


class YamlError(Exception):
    """Says why a text is not acceptable YAML. `line` counts from 1, and is None if unknown."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def read_yaml(source: bytes | str) -> tuple[JsonValue, dict[Key, int]]:
    """Returns the one document in `source` (None if it is empty), and the line of each of its keys."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _Composer  # type: ignore[assignment]
    yaml.Resolver = _Resolver
    try:
        documents = (node for node in yaml.compose_all(source) if not _is_empty(node))  # from a stray `---`
        if (document := next(documents, None)) is None:
            return None, {}
        if second := next(documents, None):
            raise YamlError("a second YAML document starts here. Remove the `---` above.", _line(second))
        builder = _Builder()
        return builder.build(document), builder.lines
    except MarkedYAMLError as error:
        raise _explain_syntax_error(error, yaml.composer.open_nodes) from None
    except ReaderError as error:
        raise YamlError(
            f"this is not YAML text ({error.reason}, at position {error.position}). Save it as UTF-8."
        ) from None
    except SettingError as error:
        raise YamlError(str(error)) from None
    except (ValueError, OverflowError, AssertionError) as error:  # for "\UFFFFFFFF", and for `%YAML 1.3`
        raise YamlError(f"this is not valid YAML: {shorten(str(error))}.") from None


def write_yaml(data: JsonValue) -> str:
    """Returns YAML that `read_yaml` reads back as `data`, and so does a reader of YAML 1.1 such as PyYAML."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = _Representer
    yaml.version = (1, 1)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = sys.maxsize
    yaml.dump(data, text := io.StringIO())
    return text.getvalue().removeprefix("%YAML 1.1\n---").lstrip()


class _Representer(SafeRepresenter):
    """Writes no aliases, and puts flat lists in brackets."""

    def ignore_aliases(self, data: JsonValue) -> bool:
        return True

    def represent_data(self, data: JsonValue) -> Node:
        node = super().represent_data(data)
        if isinstance(node, SequenceNode):
            node.flow_style = all(isinstance(item, ScalarNode) for item in node.value)
        # The versions of YAML disagree on what is a number, and only double quotes keep every line break.
        elif isinstance(data, str) and (re.match(r"[-+.\d]", data) or not data.isprintable()):
            node.style = '"'
        return node


class _Resolver(VersionedResolver):
    processing_version = (1, 2)  # whatever a `%YAML` line says

    def resolve(self, kind: type[Node], value: str, implicit: tuple[bool, bool]) -> Tag:
        if kind is ScalarNode and implicit[0]:  # it has no quotes and no tag
            for name, pattern in _RETYPED.items():
                if pattern.fullmatch(value):
                    return Tag(suffix=_TAG_PREFIX + name)
        return super().resolve(kind, value, implicit)


class _Composer(Composer):
    """Stops parsing as soon as the text is past a limit, and keeps track of the open brackets."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self._size = SizeCounter()
        self.open_nodes: list[NodeEvent] = []  # the first event of each node that is being composed

    def compose_node(self, parent: Node | None, index: Node | int | None) -> Node:
        is_key = isinstance(parent, MappingNode) and index is None
        self._size.add(depth=len(self.open_nodes), values=0 if is_key else 1)
        event = self.parser.peek_event()
        if event.anchor in self.anchors and not isinstance(event, AliasEvent):
            raise YamlError(f"the anchor &{shorten(event.anchor)} is set twice. Rename one.", _line(event))
        self.open_nodes.append(event)
        node = super().compose_node(parent, index)
        self.open_nodes.pop()
        return node


class _Builder:
    """Turns a document's nodes into plain values, with a copy for each use of an alias.

    ruamel.yaml's own loading knows no key's line, and misses a duplicate key beside a `<<`.

    Attributes:
        lines: The line of each key that it has seen.
    """

    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self._size = SizeCounter()
        self._scalars = YAML(typ="safe", pure=True).constructor

    def build(self, node: Node, key: Key = (), depth: int = 0) -> JsonValue:
        kind = _kind(node)
        self._size.add(depth, node.value if kind == "str" else "")
        if isinstance(node, MappingNode) and kind == "map":
            return self._build_section(node, key, depth)
        if isinstance(node, SequenceNode) and kind == "seq":
            for left, right in itertools.pairwise(node.value):
                _refuse_split_number(left, right, key, right_pattern="0[0-9]{2}")
            return [self.build(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, ScalarNode):
            if node.style is None:
                _refuse_unusual_space(node.value[:1] + node.value[-1:], _line(node))
            if kind in ("int", "float") and len(node.value) > _MAX_DIGITS:
                message = f"{format_key(key)} has over {_MAX_DIGITS} digits. Shorten or quote it."
                raise YamlError(message, _line(node))
            if kind in ("str", "merge"):  # as a value, `<<` is text
                return node.value
            if kind in ("null", "bool", "int", "float"):  # RL Zoo's files have `!!float 1e5`
                with contextlib.suppress(ValueError, LookupError):  # the text does not fit its tag
                    return self._scalars.construct_object(node)
        tag, where = shorten(str(node.tag).replace(_TAG_PREFIX, "!!")), format_key(key) or "the config"
        raise YamlError(f"the tag {tag} is not allowed on {where}. Write a plain value.", _line(node))

    def _build_section(self, node: MappingNode, key: Key, depth: int) -> dict[str, JsonValue]:
        for (_, value), (next_name, next_value) in itertools.pairwise(node.value):
            if _is_empty(next_value):
                _refuse_split_number(value, next_name, key, right_pattern="[0-9][-+0-9.eE]*")

        own: dict[str, JsonValue] = {}
        inherited: dict[str, JsonValue] = {}
        lines: dict[Key, int] = {}
        for name_node, value in node.value:
            name, line = name_node.value, _line(name_node)
            if (
                not isinstance(name_node, ScalarNode)
                or _is_empty(name_node)
                or "python/" in str(name_node.tag)
            ):
                raise YamlError("a key must be a plain name. Quote a value with braces or a colon.", line)
            if name_node.style is None:
                _refuse_unusual_space(name, line)
            self._size.add(depth, name, values=0)
            if _kind(name_node) == "merge":
                for part in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(section := self.build(part, key, depth + 1), dict):
                        raise YamlError("`<<` merges sections. Give it the alias of one.", line)
                    inherited = section | inherited
                continue
            full_key = (*key, name)
            if first_line := lines.get(full_key):
                where = "on one line" if first_line == line else f"on lines {first_line} and {line}"
                raise YamlError(f"{format_key(full_key)} is set twice, {where}. Keep one.", line)
            if node.flow_style and _is_empty(value) and (hint := missing_space_hint(name)):
                raise YamlError(f"`{shorten(name)}` is not a key with a value. {hint}", line)
            lines[full_key] = line
            own[name] = self.build(value, full_key, depth + 1)
        self.lines |= lines
        return inherited | own


def _line(node: Node | NodeEvent) -> int:
    return node.start_mark.line + 1


def _kind(node: Node) -> str:
    """Returns the type in a standard tag, such as `int`."""
    return str(node.tag).partition(_TAG_PREFIX)[2]


def _is_empty(node: Node) -> bool:
    return _kind(node) == "null" and node.value == ""


def _refuse_unusual_space(text: str, line: int) -> None:
    if space := _UNUSUAL_SPACE.search(text):
        name = unicodedata.name(space[0]).lower()
        raise YamlError(f"there is a {name} here. Replace it with an ordinary space.", line) from None


def _refuse_split_number(left: Node, right: Node, key: Key, right_pattern: str) -> None:
    """Raises for `[1,024]` and `{gravity: 9,81}`, where YAML takes the comma to separate two items."""
    if not (isinstance(left, ScalarNode) and isinstance(right, ScalarNode) and _kind(left) == "int"):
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


def _explain_syntax_error(error: MarkedYAMLError, open_nodes: list[NodeEvent]) -> YamlError:
    """Adds a hint to one of the parser's errors, chosen by the characters at its marks.

    `problem_mark` is where the parser stopped, and `context_mark` is the start of what it was reading.
    """
    mark = error.problem_mark
    text, character = mark.buffer, mark.buffer[mark.pointer]
    token_start = error.context_mark if isinstance(error, ScannerError) else None
    first_character = text[token_start.pointer] if token_start else None
    in_quotes = first_character in ("'", '"')
    brackets = [event.start_mark for event in open_nodes if getattr(event, "flow_style", False)]
    open_bracket = brackets[-1] if brackets and isinstance(error, ParserError) else None
    if token_start and not in_quotes and first_character not in ("|", ">"):
        mark = token_start  # a key with no colon is noticed only on a later line
    if character == "\t" and mark.line == error.problem_mark.line:
        return YamlError("YAML does not allow a tab here. Use spaces.", mark.line + 1)

    lines = text.lstrip("\ufeff").rstrip("\0").splitlines()[: mark.line + 1]
    lines_upward = list(enumerate(lines, start=1))[::-1]
    for number, line in lines_upward:
        _refuse_unusual_space(line.split("#")[0], number)
    if character == "`" and not in_quotes:
        return YamlError("a backtick is Markdown, not YAML. Remove it.", mark.line + 1)

    hint = "Check the indentation, and put text with special characters in quotes."
    if first_character == '"' and re.search(r"\\[xuU]?\Z", text[: mark.pointer]):
        hint = "Put text with backslashes in single quotes."
    elif opening := token_start if in_quotes else open_bracket:
        hint = f"Check the bracket or quote that opens on line {opening.line + 1}."
    elif character == ":" or error.context_mark:
        # `key:value` is text that runs on over the following lines, so the parser stops further down.
        for number, line in lines_upward:
            code = line.split(" #")[0].strip()
            if ": " not in code and (space_hint := missing_space_hint(code)):
                return YamlError(f"`{shorten(code)}` is not a key with a value. {space_hint}", number)
    return YamlError(f"this is not valid YAML: {shorten(error.problem, 100)}. {hint}", mark.line + 1)
