"""Registers things with modules of torch's that are too slow to import up front."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Calls ``action`` with the module: now if it is loaded, or else as soon as it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(action)


class _Finder:
    """Lets the usual finders find a module, and runs its actions once it has loaded."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        # Taken out for the search, which comes through here again.
        if (actions := _waiting.pop(name, None)) is None:
            return None
        spec: Any = importlib.util.find_spec(name)
        _waiting[name], load = actions, spec.loader.exec_module

        def load_and_act(module: ModuleType) -> None:
            load(module)
            for action in _waiting.pop(module.__name__, []):
                action(module)

        spec.loader.exec_module = load_and_act
        return spec


sys.meta_path.insert(0, _Finder())
