"""Reads a user's YAML or text file in any common encoding, with limits on its size and depth."""

import re
import warnings
from itertools import product
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from ppo_lab.errors import UsageError

MAX_BYTES, MAX_DEPTH, MAX_NODES = 2**18, 20, 50_000
_MERGE = "tag:yaml.org,2002:merge"


class Table(dict[Any, Any]):
    """A YAML mapping that remembers the line of each key, for error messages."""

    lines: dict[Any, int]


class _Loader(yaml.SafeLoader):
    """YAML's safe loader, with a limit on depth, and with numbers read as a Python programmer expects."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _error(f"it nests deeper than the limit of {MAX_DEPTH}", self.peek_event())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_table(self, node: Any) -> Table:
        table = Table(self.construct_mapping(node, deep=True))
        table.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        return table

    def construct_whole(self, node: Any) -> int:
        """Read an integer as decimal. YAML 1.1 would read 064 as octal, and 1:30 as 90."""
        if not re.fullmatch(r"[-+]?\d[\d_]*", node.value):
            raise _error(f"{node.value!r} is not a decimal number", node)
        return int(node.value.replace("_", ""))


class _Dumper(yaml.SafeDumper):
    """Quotes any text that `_Loader` would take for a number."""


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_table)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole)
_kind: Any
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?\d+$"), list("-+0123456789"))
    # Read 1e5 as a number. YAML 1.1 requires a dot and a sign, as in 1.0e+5.
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
    )


def read_text(path: Path, what: str) -> str:
    """`what` is the kind of file, for errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"The {what} {path} is larger than the limit of {MAX_BYTES // 2**10} KiB.")
    if (match := charset_normalizer.from_bytes(data).best()) is None:
        raise UsageError(f"The {what} {path} is not text in any known encoding. Save it as UTF-8.")
    if not match.encoding.startswith(("ascii", "utf")):
        warnings.warn(f"{path} was read as {match.encoding}, which is a guess. Save it as UTF-8.", stacklevel=2)
    return str(match).rstrip("\x1a")


def read_document(path: Path, what: str = "preset") -> Any:
    text = read_text(path, what)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is not None:
            _check(root)
        return None if root is None else loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{path}, {_place_and_cause(error, text)}.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: a character that is not text.") from None
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:  # such as `!!float abc`
        raise UsageError(f"{path} has a value that does not fit its type: {error}") from None


def _place_and_cause(error: yaml.MarkedYAMLError, text: str) -> str:
    """PyYAML's own words do not name a character that only looks like a space."""
    numbers = [mark.line for mark in (error.problem_mark, error.context_mark) if mark is not None]
    for number, (character, name) in product(numbers, {"\t": "a tab", "\xa0": "a no-break space"}.items()):
        if character in "".join(text.splitlines()[number : number + 1]):
            return f"line {number + 1}: {name}; YAML takes only plain spaces here"
    return f"line {numbers[0] + 1 if numbers else 1}: {error.problem}"


def to_builtin_containers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: to_builtin_containers(item) for key, item in value.items()}
    return [to_builtin_containers(item) for item in value] if isinstance(value, list) else value


def as_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check(root: yaml.Node) -> None:
    """Refuse repeated keys, and a document that would be too large or too deep with its aliases expanded."""
    waiting, count = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _error("a key must be a name", key)
                if key.value in seen and key.tag != _MERGE:
                    raise _error(f"the key {key.value!r} is repeated", key)
                seen.add(key.value)
            children = [value for _, value in node.value]
        count += len(children)
        if count > MAX_NODES:
            raise _error(f"with its aliases written out, it has more than the limit of {MAX_NODES:,} values", node)
        if depth > MAX_DEPTH:
            raise _error(f"with its aliases written out, it nests deeper than the limit of {MAX_DEPTH}", node)
        waiting += [(child, depth + 1) for child in children]


def _error(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
