"""A checksum of a Python function, so that a job is never resumed with another."""

import copyreg
import hashlib
import inspect
import logging
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from sepdask.errors import InputError

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)


def function_digest(function: Any) -> str:
    """Hash a function's code, and the values of its defaults, closure and globals.

    The user's own functions and classes are followed. Installed ones count by name and version.
    """
    digest = hashlib.sha256()
    try:
        for token in _tokens(function, []):
            digest.update(b"%d:" % len(token) + token)
    except (TypeError, RecursionError) as error:
        raise InputError(
            f"The function uses a value that cannot be compared between runs ({error}). "
            "Identify it yourself, as with version='2', and change that when you change it."
        ) from None
    return digest.hexdigest()


def _tokens(value: Any, ancestors: list[int]) -> Iterator[bytes]:
    if type(value) in _SCALARS:
        yield repr(value).encode()
    elif id(value) in ancestors:
        yield b"cycle"
    elif isinstance(value, set | frozenset):  # whose order differs between processes
        yield from sorted(b"".join(_tokens(item, ancestors)) for item in value)
    else:
        yield f"({type(value).__qualname__}".encode()
        for part in _parts(value):
            yield from _tokens(part, [*ancestors, id(value)])
        yield b")"


def _parts(value: Any) -> list[Any]:
    """The values that decide how ``value`` behaves."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).digest()]
    if (torch := sys.modules.get("torch")) and torch.is_tensor(value):
        return [value.detach().cpu().double().numpy()]  # its pickle holds a memory address
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, ModuleType):
        is_own = not _is_installed(value.__name__)
        return _module_parts(value) if is_own else [value.__name__, _version(value.__name__)]
    if isinstance(value, logging.Logger):
        return []
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, "fget", None) or getattr(value, "__func__", None)]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if callable(value) and hasattr(value, "__wrapped__"):  # as by lru_cache or numba
        return [value.__wrapped__]
    if isinstance(value, type):
        return _class_parts(value)
    return _pickled_parts(value)


def _function_parts(function: FunctionType) -> list[Any]:
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    module = function.__globals__.get("__name__", "")
    if _is_installed(module):
        return [module, function.__qualname__, _version(module), closure]
    used = sorted(set(_names_in(function.__code__)) & function.__globals__.keys())
    defaults = function.__defaults__, function.__kwdefaults__
    return [function.__code__, defaults, closure, [function.__globals__[name] for name in used]]


def _class_parts(kind: type) -> list[Any]:
    if _is_installed(kind.__module__):
        return [kind.__module__, kind.__qualname__, _version(kind.__module__)]
    own = vars(kind).items()
    members = {
        name: member
        for name, member in own
        if inspect.isfunction(member) or not name.startswith("_")
        if not inspect.ismemberdescriptor(member)
    }
    return [kind.__bases__, members]


def _module_parts(module: ModuleType) -> list[Any]:
    """The source of the user's own module, and what it has imported of the user's other code."""
    imported = [
        member
        for member in vars(module).values()
        if (owner := inspect.getmodule(member)) not in (None, module)
        and not _is_installed(owner.__name__)  # type: ignore[union-attr]
    ]
    file = getattr(module, "__file__", None)
    return [file and Path(file).read_bytes(), imported]


def _pickled_parts(value: Any) -> list[Any]:
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or package == "sepdask"
    return package != "__main__" and (is_library or file.startswith(_INSTALLED))


def _version(module: str) -> str:
    return str(getattr(sys.modules.get(module.partition(".")[0]), "__version__", ""))
