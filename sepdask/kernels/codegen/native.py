"""Small loops that LLVM compiles without numba, once for each filter length or type of voxel.

That takes a tenth of a second where numba takes several, so each variant can have its own code.
Kernels call the result by its address.
"""

import hashlib
import inspect
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from sepdask.kernels.codegen.jit import LANES, TARGET, cache_folder
from sepdask.kernels.codegen.vector import Emitter, kernel_call
from sepdask.storage.local import atomic_write

_SYMBOL = "loop"
_DIGEST_BYTES = 32


@cache
def address_of(emit: Callable[..., None], *variant: Hashable) -> int:
    """Of the code for ``emit(emitter, *variant, *integers)``, a function of the integers."""
    with global_compiler_lock:
        return _engine(emit, variant).get_function_address(_SYMBOL)


@kernel_call
def call(_context: Any, address: Any, integers: Any) -> Any:
    """In a kernel, run the code at ``address`` on a tuple of integers."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), values)

    return types.void(types.int64, types.UniTuple(types.int64, len(integers))), generate


@cache  # an engine owns its code, so it must never be dropped
def _engine(emit: Callable[..., None], variant: tuple[Hashable, ...]) -> Any:
    key = hashlib.sha256(repr((variant, LANES)).encode()).hexdigest()[:16]
    path = cache_folder(emit) / f"{emit.__name__}-{key}.o"
    if (code := _read(path)) is None:
        code = machine().emit_object(optimised(emit, *variant))
        _write(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def machine() -> Any:
    triple, cpu, features = TARGET
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)


def optimised(emit: Callable[..., None], *variant: Hashable) -> Any:
    """The LLVM module. Light optimisation is enough to move the sums to registers."""
    integers = [ir.IntType(64)] * (len(inspect.signature(emit).parameters) - len(variant) - 1)
    module = ir.Module()
    module.triple = TARGET[0]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), integers), _SYMBOL)
    builder = ir.IRBuilder(function.append_basic_block())
    emit(Emitter(builder), *variant, *function.args)
    builder.ret_void()
    parsed, target = llvm.parse_assembly(str(module)), machine()
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def _read(path: Path) -> bytes | None:
    """None also if the file is damaged, since running it would crash, or worse."""
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(code := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    # If nowhere is writable, each process compiles.
    with suppress(OSError), atomic_write(path, sync=False) as draft:
        draft.write_bytes(hashlib.sha256(code).digest() + code)
