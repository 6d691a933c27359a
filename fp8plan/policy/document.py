"""Parses YAML into dicts, lists and strings, and records the line number of every key for error messages."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import yaml

from fp8plan.errors import PolicyError

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
"""Values are counted with aliases expanded, which stops an alias bomb."""
MAX_DEPTH = 16

KeyPath: TypeAlias = tuple[str | int, ...]
"""The keys and list indices that lead from the root of a document to a value."""

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"


@dataclass
class Document:
    """Parsed YAML. `line_numbers` is empty for a policy that was passed as a mapping."""

    name: str
    data: Any = None
    line_numbers: dict[KeyPath, int] = field(default_factory=dict)

    def format_location(self, key_path: KeyPath) -> str:
        """Return `file:line` for the value at `key_path`, or for its nearest ancestor that has a line number."""
        while key_path and key_path not in self.line_numbers:
            key_path = key_path[:-1]
        return f"{self.name}:{self.line_numbers[key_path]}" if key_path in self.line_numbers else self.name


def parse_document(text: bytes, name: str) -> Document:
    """Parse the YAML `text` of the file `name`.

    Keys are converted to lower case, scalars remain strings, and keys without a value are dropped.
    """
    if len(text) > MAX_BYTES:
        raise PolicyError(f"{name}: a policy may be {MAX_BYTES // 1024} KiB at most\n  Use globs to shorten it.")
    document = Document(name)
    reader = _NodeReader(document)
    try:
        reader.check_event_limits(text)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        location = f"{name}:{mark.line + 1}" if mark else name
        raise PolicyError(f"{location}: invalid YAML: {error.problem}\n  {_suggest_syntax_fix(error, text)}") from None
    except yaml.YAMLError:
        raise PolicyError(f"{name}: this is not UTF-8 text\n  Save the policy as UTF-8.") from None
    if root is None or root.tag == _NULL_TAG:
        document.data = {}
    else:
        document.data = reader.read_node(root, key_path=(), depth=0)
    return document


def _suggest_syntax_fix(error: yaml.MarkedYAMLError, text: bytes) -> str:
    message = f"{error.context} {error.problem}"
    if "alias" in message:
        return 'Put a pattern that begins with * in quotes: match: "*.mlp"'
    if "\\t" in message:
        return "Use spaces: YAML allows no tabs here."
    if b"```" in text:
        return "Remove the ``` lines that were pasted with the text."
    if "\N{NO-BREAK SPACE}".encode() in text:
        return "The file contains a no-break space (U+00A0), as text from a web page may. Replace it with a space."
    if "single document" in message:
        return "A policy is one YAML document: remove the second `---`."
    return "Check the indentation, colons, quotes and brackets on this line and the previous one."


def _get_line_number(item: Any) -> int:
    """Return the line, counted from 1, on which a YAML node or event starts."""
    return item.start_mark.line + 1


@dataclass
class _NodeReader:
    """Converts YAML nodes to data, fills `document.line_numbers` and enforces the size limits."""

    document: Document
    value_count: int = 0

    def check_event_limits(self, text: bytes) -> None:
        """Check the limits on the flat event stream of `text`, before `yaml.compose` can overflow the stack."""
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            self._count_value(event, depth)
        self.value_count = 0

    def read_node(self, node: yaml.Node, key_path: KeyPath, depth: int) -> Any:
        self._count_value(node, depth)
        self.document.line_numbers.setdefault(key_path, _get_line_number(node))
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, key_path, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = [item for item in node.value if item.tag != _NULL_TAG]
            return [self.read_node(item, (*key_path, index), depth + 1) for index, item in enumerate(items)]
        return node.value.strip()

    def _read_mapping(self, node: yaml.MappingNode, key_path: KeyPath, depth: int) -> dict[str, Any]:
        merged_entries: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        key_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _MERGE_TAG:
                sources = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for source in sources:
                    if not isinstance(source, yaml.MappingNode):
                        raise self._create_error(key_node, "the value of << must be a mapping\n  Write `<<: *anchor`.")
                    merged_entries = self.read_node(source, key_path, depth) | merged_entries
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._create_error(key_node, "a key must be a string\n  Write `key: value`.")
            key = key_node.value.strip().lower().replace("-", "_")
            if key in key_lines:
                message = f'duplicate key "{key}", first set on line {key_lines[key]}\n  Keep one of the two.'
                raise self._create_error(key_node, message)
            key_lines[key] = _get_line_number(key_node)
            self.document.line_numbers[(*key_path, key)] = key_lines[key]
            if value_node.tag != _NULL_TAG and value_node.value != "":
                entries[key] = self.read_node(value_node, (*key_path, key), depth)
        return merged_entries | entries

    def _count_value(self, item: yaml.Node | yaml.Event, depth: int) -> None:
        self.value_count += 1
        if self.value_count > MAX_VALUES or depth > MAX_DEPTH:
            limits = f"{MAX_VALUES:,} values, nested {MAX_DEPTH} deep, with its aliases expanded"
            raise self._create_error(item, f"this policy is too large\n  A policy may hold {limits}.")

    def _create_error(self, item: yaml.Node | yaml.Event, message: str) -> PolicyError:
        return PolicyError(f"{self.document.name}:{_get_line_number(item)}: {message}")
