"""Describes a user's function by its code, since its name stays the same when it is edited."""

import ast
import dis
import functools
import inspect
import site
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.tokenize import TokenizationError, tokenize

_LIBRARY_FOLDERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
_PLAIN = str | bytes | int | float | complex | np.generic | np.ndarray | None
# Where decorators, numba and np.vectorize keep the function that they wrap.
_WRAPPED = ("__wrapped__", "py_func", "pyfunc", "__func__", "fget")
_MUTATORS = {"append", "add", "update", "extend", "insert", "pop", "setdefault", "clear"}


def is_users(value: Any) -> bool:
    """Whether a function, class or module is the user's own, and not of an installed library."""
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    if not isinstance(name, str) or name.partition(".")[0] == "dask_sidr":
        return False
    path = getattr(sys.modules.get(name), "__file__", None)
    if name == "__main__" or path is None:
        return name.partition(".")[0] not in sys.stdlib_module_names
    return not path.startswith(_LIBRARY_FOLDERS)


def describe_function(function: Any, containers: bool = True) -> Any:
    """Plain data for a callable: its code, its values, and those of the user's code that it uses.

    Without ``containers``, lists, dicts, sets and switches that it finds in its module are left
    out. Functions that read input keep their caches and their progress in those.
    """
    walk = _FunctionWalk(containers)
    is_function = isinstance(function, FunctionType)
    return walk.function(function) if is_function else walk.value(function)


class _FunctionWalk:
    """Follows what a function refers to, and visits nothing twice."""

    def __init__(self, containers: bool) -> None:
        self._containers = containers
        self._visited: list[Any] = []

    def value(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, CodeType):
            return self._code(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.value, value), key=str)
        if isinstance(value, tuple):
            return [self.value(item) for item in value]
        if any(value is earlier for earlier in self._visited):
            return "again"
        self._visited.append(value)
        return self._composite(value)

    def _composite(self, value: Any) -> Any:
        if isinstance(value, list):
            return self.value(tuple(value))
        if isinstance(value, dict):
            return self.value(tuple(value.items()))
        if isinstance(value, functools.partial):
            return self.value((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.value((value.__func__, value.__self__))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, FunctionType) and (is_users(value) or value.__closure__):
            return self.function(value)
        if isinstance(value, type) and is_users(value):
            return self.value((value.__bases__, _members(value)))
        if isinstance(value, FunctionType | type | np.ufunc):
            return _library_name(value)
        for name in _WRAPPED:
            if callable(inner := getattr(value, name, None)):
                return self.value(inner)
        if is_users(type(value)) and hasattr(value, "__dict__"):
            return self.value((type(value), vars(value)))
        try:
            return tokenize(value, ensure_deterministic=True)
        except TokenizationError:
            return _library_name(type(value))  # a lock, an open file or the like

    def function(self, function: FunctionType) -> Any:
        self._visited.append(function)
        code, changed = function.__code__, _changed_names(function)
        closure = {
            name: contents
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
            for contents in _contents(cell)
        }
        names = dict(_globals(function)) if is_users(function) else {}
        if not self._containers:
            names = {n: v for n, v in names.items() if not isinstance(v, list | dict | set | bool)}
        values = {n: v for n, v in (names | closure).items() if n not in changed}
        return self.value((code, function.__defaults__, function.__kwdefaults__, values))

    def _code(self, code: CodeType) -> list:
        """The instructions with their arguments, so without comments, docstring or line numbers."""
        steps = (step for step in dis.get_instructions(code) if step.opname != "NOP")
        return [[s.opname, self.value(s.argval), type(s.argval).__name__] for s in steps]


def _library_name(value: Any) -> list[str]:
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    return [package, getattr(value, "__qualname__", value.__name__)]


def _members(cls: type) -> dict[str, Any]:
    """A class's methods and constants, without what Python adds to every class."""
    return {
        name: member
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_abc")) or isinstance(member, FunctionType)
    }


def _contents(cell: Any) -> Iterator[Any]:
    with suppress(ValueError):  # The name has no value yet.
        yield cell.cell_contents


def _names(code: CodeType) -> list[str]:
    inner = (name for c in code.co_consts if isinstance(c, CodeType) for name in _names(c))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _globals(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What the code's names mean in its module, and in the user's modules that it imports."""
    names = _names(function.__code__)
    imported = {name: sys.modules[name] for name in names if name in sys.modules}
    spaces: list[Mapping[str, Any]] = [function.__globals__]
    spaces.append({n: m for n, m in imported.items() if is_users(m) and n not in spaces[0]})
    for number, space in enumerate(spaces):
        for name in filter(space.__contains__, names):
            yield f"{number}.{name}" if number else name, (value := space[name])
            is_module = isinstance(value, ModuleType) and is_users(value)
            if is_module and all(vars(value) is not known for known in spaces):
                spaces.append(vars(value))


def _changed_names(function: FunctionType) -> set[str]:
    """Outer names that the function itself changes, such as a cache or a count of its calls."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError, TypeError):
        return set()
    changed: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global | ast.Nonlocal):
            changed.update(node.names)
        elif isinstance(node, ast.Subscript | ast.Attribute) and isinstance(node.value, ast.Name):
            target = function.__globals__.get(node.value.id, [])
            is_container = isinstance(target, list | dict | set)
            mutates = is_container and getattr(node, "attr", "") in _MUTATORS
            if mutates or isinstance(node.ctx, ast.Store):
                changed.add(node.value.id)
    return changed
