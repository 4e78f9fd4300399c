"""SciPy's BLAS matrix product, in a form that cached Numba kernels can call."""

import threading
from functools import cache
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from scipy.linalg import cython_blas
from threadpoolctl import ThreadpoolController

# Linked by name, since cached code cannot hold an address.
_SYMBOL = "ppo_lab_sgemm"
binding.add_symbol(_SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "sgemm"))

PLAIN, TRANSPOSED = ord("N"), ord("T")


@intrinsic
def sgemm(
    _: Any,
    op_a: Any,
    op_b: Any,
    m: Any,
    n: Any,
    k: Any,
    a: Any,
    lda: Any,
    b: Any,
    ldb: Any,
    beta: Any,
    c: Any,
    ldc: Any,
) -> Any:
    """Column-major C(m, n) = op(A) op(B) + beta C, on float32 matrices given by their addresses."""
    size, address = types.int32, types.int64
    signature = types.void(
        types.int8, types.int8, size, size, size, address, size, address, size, types.float32, address, size
    )

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        opaque = cgutils.voidptr_t

        def by_reference(value: Any) -> Any:
            return builder.bitcast(cgutils.alloca_once_value(builder, value), opaque)

        passed = [
            builder.inttoptr(value, opaque) if kind == address else by_reference(value)
            for value, kind in zip(arguments, signature.args, strict=True)
        ]
        passed.insert(5, by_reference(context.get_constant(types.float32, 1.0)))  # alpha
        declaration = ir.FunctionType(ir.VoidType(), [opaque] * len(passed))
        builder.call(cgutils.get_or_insert_function(builder.module, declaration, _SYMBOL), passed)

    return signature, generate


@cache
def _library() -> ThreadpoolController:
    """The BLAS to limit.

    It is only SciPy's if that ships its own, so that NumPy's keeps its threads for the environments.
    """
    everything = ThreadpoolController().select(user_api="blas")
    paths = [library.filepath for library in everything.lib_controllers if "scipy.libs" in library.filepath]
    return everything.select(filepath=paths) if paths else everything


def takes_32_bit_sizes() -> bool:
    """Whether SciPy's BLAS takes the integers that `sgemm` passes. The capsule's name is its signature."""
    return "(char *, char *, int *," in repr(cython_blas.__pyx_capi__["sgemm"])


class _SingleThreaded:
    """A context in which BLAS uses one thread. More would compete with torch's, and change the order of its sums.

    The limit holds for the whole process. If several models train in threads, the last one to leave lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._before = {library: library.num_threads for library in _library().lib_controllers}
                for library in self._before:  # `limit` takes several times as long
                    library.set_num_threads(1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                for library, threads in self._before.items():
                    library.set_num_threads(threads)


SINGLE_THREADED = _SingleThreaded()
