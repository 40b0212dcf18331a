"""Having the main thread call a function, whatever Python it is running. Only the C API offers that."""

import ctypes
import threading
from collections.abc import Callable

from fxstruct._compat import torch_dynamo


class _CallsWhenTested:
    """`PyObject_IsTrue` of this calls the function. A ctypes callback would swallow a Ctrl-C instead."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __bool__(self) -> bool:
        self._function()
        return False


class Timer:
    """Calls `function` between two bytecodes of the main thread, as a signal handler would be called."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._call = _CallsWhenTested(function)  # the interpreter only borrows it

    def start(self, seconds: float) -> None:
        torch_dynamo.hide_from_dynamo(_CallsWhenTested.__bool__)
        arguments = ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self._call)
        timer = threading.Timer(seconds, ctypes.pythonapi.Py_AddPendingCall, arguments)
        timer.daemon = True
        timer.start()
