"""Compiles and caches the kernels, and lets them turn an address into an array."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils, event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.types.function_type import CompileResultWAP
from numba.extending import intrinsic

# Reordering sums lets them vectorise. NaN and infinity keep their meaning.
_FASTMATH = {"reassoc", "contract", "nsz"}


# Numba's cache notices edits to a kernel's own file, but not to the kernels that it calls. So each kernel's name gets a
# hash of all the files with kernels. It also covers the processor, since machines may share a home folder.
_HERE = Path(__file__)
_FILES = [_HERE, _HERE.with_name("threads.py"), *sorted(_HERE.with_name("primitives").glob("*.py"))]
_SOURCES = b"".join(path.read_bytes() for path in _FILES)
PROCESSOR = repr(cpu_target.target_context.codegen().magic_tuple())
_VERSION = hashlib.sha256(_SOURCES + PROCESSOR.encode()).hexdigest()[:8]
_cached_kernels: list[Any] = []


class _ForgivingCache(FunctionCache):
    """Numba's cache, except that a failure to read or write it only costs a compilation, and never stops a run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba's own method first imports its whole compiler, which takes longer than loading all our kernels.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            return self._forget()

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._forget()

    def signatures(self) -> list[Any]:
        try:
            return [key[0] for key in self._cache_file._load_index()]
        except Exception:
            return []

    def _forget(self) -> None:
        with suppress(OSError):
            os.unlink(self._cache_file._index_path)


def kernel(fn: Callable[..., Any], reorder: bool = True) -> Any:
    """Decorate a function so that it is compiled on first use, and cached. Without `reorder`, it rounds as written."""
    fn.__qualname__ += f"_{_VERSION}"
    compiled = njit(fastmath=_FASTMATH if reorder else False, error_model="numpy", nogil=True)(fn)
    with suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
        compiled._cache = _ForgivingCache(fn)
        _cached_kernels.append(compiled)
    return compiled


def load_cached_kernels() -> None:
    """Load now what earlier processes have compiled, of the kernels that have been imported."""
    for compiled in _cached_kernels:
        for signature in compiled._cache.signatures():
            if (result := compiled._cache.load_overload(signature, compiled.targetctx)) is not None:
                compiled.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
                compiled.add_overload(result)


def _pointer_to(kind: Any) -> Any:
    result = types.CPointer(kind)

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(result))

        return result(types.int64), generate

    return cast


# From an address to a pointer, for `carray`.
floats, doubles, integers = map(_pointer_to, (types.float32, types.float64, types.int64))


@cache
def address_of(function: Any) -> int:
    """The address at which `call` finds a kernel that takes three integers and returns one."""
    return CompileResultWAP(function.get_compile_result(types.int64(*[types.int64] * 3))).__wrapper_address__()


@intrinsic
def call(_: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call a kernel by its address. Its code is then not compiled again as a part of each caller."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(arguments[0].type, [arguments[0].type] * 3)
        return builder.call(builder.inttoptr(arguments[0], kind.as_pointer()), arguments[1:])

    return types.int64(*[types.int64] * 4), generate


@intrinsic
def stack_words(_: Any) -> Any:
    """The address of eight int64 words, which last until the calling kernel returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.IntType(64), 8), ir.IntType(64))

    return types.int64(), generate


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memmove(builder, *pointers, arguments[2], 1)

    return types.void(*[types.int64] * 3), generate


class _Notice(event.Listener):
    """Logs one line when the kernels start to compile, to explain the pause of a first run."""

    given = False

    def on_start(self, happening: Any) -> None:
        if not self.given and happening.data["dispatcher"].py_func.__module__.startswith(f"{__package__}."):
            self.given = True
            logging.getLogger("ppo_lab").warning("Compiling the CPU kernels. This takes some seconds, once.")

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _Notice())
