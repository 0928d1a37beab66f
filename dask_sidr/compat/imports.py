"""Runs a step once another library has been imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


class AfterImport:
    """Calls ``step`` now if the package ``name`` is loaded, and otherwise as soon as it is.

    While it waits, it is one of Python's finders of modules, in ``sys.meta_path``.
    """

    def __init__(self, name: str, step: Callable[[], object]) -> None:
        """Call ``step`` now if the package ``name`` is imported, or else as soon as it is."""
        self._name, self._step, self._finding = name, step, False
        if name in sys.modules:
            step()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> None:
        """Remove this import hook, so that its callback is not run when the package is imported."""
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the awaited package's spec, with a loader that runs a callback after the import.

        Return None for any other module, which leaves it to Python's other finders.
        """
        if name != self._name or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        # A package that is only looked for is not imported, so the step waits for its loader.
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def _loaded(self) -> None:
        """Run the callback that waited for a package's import, unless it was cancelled."""
        if self in sys.meta_path:
            self.cancel()
            self._step()


class _Loader:
    """Wraps a module's loader, to call ``then`` once the module's code has run."""

    def __init__(self, loader: Loader, then: Callable[[], None]) -> None:
        """Keep the real loader, and the function to call after it has run the module."""
        self._loader, self._then = loader, then

    def __getattr__(self, name: str) -> object:
        """Take every other attribute from the wrapped loader."""
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        """Run a module's code with its real loader, and then call the after-import callback.

        The module gets that loader back as its own.
        """
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        self._then()
