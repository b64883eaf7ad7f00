"""YAML to plain data and back, with numbers read as people write them and nothing dropped in silence."""

import itertools
import re
import unicodedata
from typing import Any

import yaml

from ppo_jax.config.errors import missing_space
from ppo_jax.config.values import Budget, Key, SettingError, clipped, spelled

_TAG = "tag:yaml.org,2002:"
_DIGITS = "[0-9]+(?:_[0-9]+)*"
_INT = re.compile(rf"[-+]?(?:{_DIGITS}|0x[0-9a-fA-F]+)\Z")
_FLOAT = re.compile(
    rf"(?:[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
    r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))\Z"
)


class YamlError(Exception):
    """Text that is not acceptable YAML. `line` counts from 1."""

    def __init__(self, message: str, mark: Any = None, line: int | None = None) -> None:
        super().__init__(message)
        self.line: int | None = mark.line + 1 if mark else line


class _Loader(yaml.SafeLoader):
    """Composes nodes within the limits. It leaves out YAML 1.1's dates, and its base 8 and base 60."""

    yaml_implicit_resolvers = {
        first: [(tag, rule) for tag, rule in rules if tag.removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, source: bytes | str) -> None:
        super().__init__(source)
        self._budget = Budget()
        self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._budget.spend(self._depth, values=0 if is_key else 1)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes text that either this module or plain YAML 1.1 would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        flat = not any(isinstance(item, list | dict) for item in data)
        return self.represent_sequence(f"{_TAG}seq", data, flow_style=flat)

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # Only double quotes keep every kind of line break.
        style = None if data.isprintable() else '"'
        return self.represent_scalar(f"{_TAG}str", data, style)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(f"{_TAG}int", _INT, list("-+0123456789"))
    _kind.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))


def write_yaml(data: Any) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


def read_yaml(source: bytes | str) -> tuple[Any, dict[Key, int]]:
    """The one document in `source` (None if it is empty), and the line of each of its keys."""
    try:
        loader = _Loader(source)
        documents: list[yaml.Node] = []
        while loader.check_node():
            node: Any = loader.get_node()
            if not _is_empty(node):
                documents.append(node)
            if len(documents) > 1:
                raise YamlError(
                    "a second YAML document starts here. Remove the `---` above.", node.start_mark
                )
        builder = _Builder()
        return builder.build(documents[0], (), 0) if documents else None, builder.lines
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error) from None
    except yaml.reader.ReaderError as error:
        raise YamlError(
            f"this is not YAML text ({error.reason}, at position {error.position}). Save it as UTF-8."
        ) from None
    except SettingError as error:
        raise YamlError(str(error)) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out for an escape such as "\UFFFFFFFF"
        raise YamlError(f"this is not valid YAML: {clipped(str(error))}.") from None


def _syntax_error(error: yaml.MarkedYAMLError) -> YamlError:
    mark: Any = error.problem_mark
    problem = error.problem or ""
    if "'\\t'" in problem:
        return YamlError("YAML does not allow a tab here. Use spaces.", mark)
    if "expected ':'" in problem:
        mark = error.context_mark
    lines = (mark.buffer or "").lstrip("\ufeff").rstrip("\0").splitlines()
    for number in range(min(mark.line, len(lines) - 1), -1, -1):
        if odd := _odd_space(lines[number].split("#")[0]):
            return YamlError(odd, line=number + 1)
    if "'`'" in problem:
        return YamlError("a backtick is Markdown, not YAML. Remove it.", mark)
    if "expected ':'" in problem or "mapping values" in problem or "<block end>" in problem:
        # `key:value` is text that runs on over the following lines, so YAML stumbles further down.
        for number in range(min(mark.line, len(lines) - 1), -1, -1):
            text = lines[number].split(" #")[0].strip()
            if ": " not in text and (advice := missing_space(text)):
                return YamlError(f"`{clipped(text)}` is not a key with a value. {advice}", line=number + 1)
    if "escape" in problem:
        advice = "Put text with backslashes in single quotes."
    elif error.context_mark and ("flow" in str(error.context) or "quoted" in str(error.context)):
        advice = f"Check the bracket or quote that opens on line {error.context_mark.line + 1}."
    else:
        advice = "Check the indentation, and put text with special characters in quotes."
    problem = f"{error.context}, {problem}" if "occurrence" in problem else problem
    return YamlError(f"this is not valid YAML: {clipped(problem, 100)}. {advice}", mark)


def _odd_space(text: str) -> str | None:
    """Text pasted from a web page has spaces that look ordinary, and that YAML takes for letters."""
    if odd := re.search(r"[\xa0\u2000-\u200b\u202f\u3000\ufeff]", text):
        return f"there is a {unicodedata.name(odd[0]).lower()} here. Replace it with an ordinary space."
    return None


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null" and node.value == ""


class _Builder:
    """Turns nodes into data. Every use of an alias is built anew, and paid for from one budget."""

    def __init__(self) -> None:
        self.lines: dict[Key, int] = {}
        self._budget = Budget()

    def build(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self._budget.spend(depth, node.value if node.tag == f"{_TAG}str" else "")
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            for left, right in itertools.pairwise(node.value):
                _refuse_split_number(left, right, key, "0[0-9]{2}")
            return [self.build(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            text = node.value
            if node.style is None and (odd := _odd_space(text[:1] + text[-1:])):
                raise YamlError(odd, node.start_mark)
            if kind in ("str", "merge"):
                return text
            if kind == "null":
                return None
            if kind == "bool" and text.lower() in _Loader.bool_values:
                return _Loader.bool_values[text.lower()]
            if kind in ("int", "float") and len(text) > 100:
                raise YamlError(f"{spelled(key)} has over 100 digits. Shorten or quote it.", node.start_mark)
            if kind == "int" and _INT.match(text):
                return int(text, 16 if "x" in text else 10)
            if kind == "float" and _FLOAT.match(text):
                return float(text.replace(".", "") if text[-1].isalpha() else text)
        tag = clipped(node.tag.replace(_TAG, "!!"))
        message = f"the tag {tag} is not allowed on {spelled(key) or 'the config'}. Write a plain value."
        raise YamlError(message, node.start_mark)

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        for (_, left), (right, value) in itertools.pairwise(node.value):
            if _is_empty(value):
                _refuse_split_number(left, right, key, "[0-9][-+0-9.eE]*")
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for name_node, value in node.value:
            name, mark = name_node.value, name_node.start_mark
            if not isinstance(name_node, yaml.ScalarNode) or "python/" in name_node.tag:
                raise YamlError("a key must be a plain name. Quote a value that has braces in it.", mark)
            if name_node.style is None and (odd := _odd_space(name)):
                raise YamlError(odd, mark)
            self._budget.spend(depth, name, values=0)
            if name_node.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise YamlError("`<<` merges sections. Give it the alias of one.", mark)
                    inherited = self.build(source, key, depth + 1) | inherited
                continue
            if name in seen:
                where = f"on lines {seen[name]} and {mark.line + 1}"
                where = where if seen[name] != mark.line + 1 else "on one line"
                raise YamlError(f"{spelled((*key, name))} is set twice, {where}. Keep one.", mark)
            if node.flow_style and _is_empty(value) and (advice := missing_space(name)):
                raise YamlError(f"`{clipped(name)}` is not a key with a value. {advice}", mark)
            seen[name] = mark.line + 1
            own[name] = self.build(value, (*key, name), depth + 1)
        self.lines |= {(*key, name): line for name, line in seen.items()}
        return inherited | own


def _refuse_split_number(left: yaml.Node, right: yaml.Node, key: Key, tail: str) -> None:
    """In brackets a comma separates items, so `[1,024]` and `{gravity: 9,81}` would lose their number."""
    scalars = isinstance(left, yaml.ScalarNode) and isinstance(right, yaml.ScalarNode)
    touching = (
        left.end_mark.index + 1 == right.start_mark.index and left.end_mark.line == right.start_mark.line
    )
    if scalars and touching and left.tag == f"{_TAG}int" and re.fullmatch(tail, right.value):
        raise YamlError(
            f"{spelled(key) or 'the config'} has {clipped(f'{left.value},{right.value}')}, which the comma "
            "splits in two. Write numbers like 0.99 and 1_024.",
            left.start_mark,
        )
