"""How the kernels are compiled, and how they reach torch's memory."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import njit, types
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic

# Reordering sums lets them vectorise. NaN and infinity keep their meaning.
_FASTMATH = {"reassoc", "contract", "nsz"}


# Numba's cache follows a kernel's own file, but not the files of those that it calls, so a kernel's name holds a hash
# of them all. It holds the processor too: machines that share a home folder would write to the same files.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_PROCESSOR = repr(cpu_target.target_context.codegen().magic_tuple())
_VERSION = hashlib.sha256(_SOURCES + _PROCESSOR.encode()).hexdigest()[:8]


class _ForgivingCache(FunctionCache):
    """A cache that cannot be read or written costs a compilation, and stops no run."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # unpickling a damaged file can raise anything
            return self._forget()

    def save_overload(self, sig: Any, data: Any) -> None:
        try:
            super().save_overload(sig, data)
        except Exception:
            self._forget()

    def _forget(self) -> None:
        with suppress(OSError):
            os.unlink(self._cache_file._index_path)


def kernel(fn: Callable[..., Any], reorder: bool = True) -> Any:
    """Compile on first use, and cache. Without `reorder`, each operation rounds as it is written."""
    fn.__qualname__ += f"_{_VERSION}"
    compiled = njit(fastmath=_FASTMATH if reorder else False, error_model="numpy", nogil=True)(fn)
    with suppress(RuntimeError):  # neither the install nor the user's cache folder can be written
        compiled._cache = _ForgivingCache(fn)
    return compiled


def _pointer_to(kind: Any) -> Any:
    result = types.CPointer(kind)

    @intrinsic
    def cast(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(result))

        return result(types.int64), generate

    return cast


# From an address to a pointer, for `carray`.
floats, integers = _pointer_to(types.float32), _pointer_to(types.int64)


class _Notice(event.Listener):
    """Explains the pause of a first run."""

    given = False

    def on_start(self, happening: Any) -> None:
        if not self.given and happening.data["dispatcher"].py_func.__module__.startswith(f"{__package__}."):
            self.given = True
            logging.getLogger("ppo_lab").warning("Compiling the CPU kernels. This takes some seconds, once.")

    def on_end(self, happening: Any) -> None:
        pass


event.register("numba:compile", _Notice())
