"""Looking a private name of torch up when it is first used.

On a release that has dropped one, only the feature that needs it fails, with an error that says so.
"""

import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from fxstruct._errors import Error

TESTED_RELEASES = "2.11, 2.13 and 2.14"

PATHS: dict[str, dict[str, str]] = {}  # for each module of this package, where torch keeps its names


def on_first_use(owner: str, feature: str, /, **paths: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module `owner`. A path is `module:attribute`, or `module:` for the module."""
    PATHS[owner] = paths

    def look_up(name: str) -> Any:
        if name not in paths:
            raise AttributeError(name)
        module, _, attribute = paths[name].partition(":")
        try:
            found = sys.modules.get(module) or importlib.import_module(module)
            found = operator.attrgetter(attribute)(found) if attribute else found
        except (ImportError, AttributeError) as error:
            raise Error(
                f"fxstruct needs {module}.{attribute} for {feature}, and torch {torch.__version__} does not "
                f"have it. Install one of the tested releases: {TESTED_RELEASES}."
            ) from error
        setattr(sys.modules[owner], name, found)
        return found

    return look_up
