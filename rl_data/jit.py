"""The decorator for every numba kernel, and the machine operations that they share."""

import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils as _cgutils

# Numba notices changes to a kernel's own file only. Naming the cache after the shared callees covers the rest.
_SHARED = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "boundary.py")))
_BYTE_POINTER = ir.IntType(8).as_pointer()
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result", covariant=True)
# Numba's tools for code generation have no types. Callers do not pass an intrinsic's first argument.
intrinsic = cast("Callable[[Callable[..., object]], Callable[..., Any]]", extending.intrinsic)
cgutils: Any = _cgutils


class Kernel(Protocol[_Arguments, _Result]):
    """A compiled function. `py_func` is the Python that it came from."""

    py_func: Callable[..., Any]

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result: ...


def kernel(function: Callable[_Arguments, _Result]) -> Kernel[_Arguments, _Result]:
    """Compile on first use, cached on disk where any cache folder is writable."""
    return _compiled(function)


def borrowing_kernel(function: Callable[_Arguments, _Result]) -> Kernel[_Arguments, _Result]:
    """A `kernel` that neither makes nor returns an array. Numba then counts no references, which halves a call."""
    return _compiled(function, _nrt=False)


def inlined_kernel(function: Callable[_Arguments, _Result]) -> Kernel[_Arguments, _Result]:
    """A `borrowing_kernel` for the inner loops of other kernels, where a call would cost more than its work."""
    return _compiled(function, _nrt=False, forceinline=True)


def _compiled(function: Callable[_Arguments, _Result], **options: bool) -> Kernel[_Arguments, _Result]:
    function.__qualname__ += f"_{_SHARED:x}"
    njit: Callable[..., object] = partial(numba.njit, function, nogil=True, error_model="numpy")
    try:
        compiled = njit(cache=True, **options)
    except RuntimeError:
        compiled = njit(**options)
    return cast("Kernel[_Arguments, _Result]", compiled)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """memcpy between two addresses. A short copy is two overlapping moves of fixed size, which need no call."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, _BYTE_POINTER) for address in args[:2])
        length = args[2]
        done = builder.append_basic_block()
        for size in map(length.type, (64, 32, 16, 8, 4)):
            rest = builder.sub(length, size)
            with builder.if_then(builder.icmp_unsigned("<=", rest, size)):
                for at in length.type(0), rest:
                    cgutils.raw_memcpy(builder, builder.gep(to, [at]), builder.gep(origin, [at]), size, 1)
                builder.branch(done)
        cgutils.raw_memcpy(builder, to, origin, length, 1)
        builder.branch(done)
        builder.position_at_end(done)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@intrinsic
def bytes_differ(_: Any, left: Any, right: Any, nbytes: Any) -> Any:
    """memcmp between two addresses."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [_BYTE_POINTER, _BYTE_POINTER, ir.IntType(64)])
        pointers = [builder.inttoptr(address, _BYTE_POINTER) for address in args[:2]]
        order = builder.call(cgutils.get_or_insert_function(builder.module, kind, "memcmp"), [*pointers, args[2]])
        return builder.icmp_signed("!=", order, order.type(0))

    return numba.boolean(numba.int64, numba.int64, numba.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading the cache line at an address. A bad address is harmless."""
    return numba.void(numba.int64), partial(_generate_prefetch, 3)


@intrinsic
def prefetch_far(_: Any, address: Any) -> Any:
    """`prefetch` into the second cache only, for which more loads can be under way at once."""
    return numba.void(numba.int64), partial(_generate_prefetch, 2)


def _generate_prefetch(locality: int, context: Any, builder: Any, signature: Any, args: Any) -> None:
    word = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(args[0], _BYTE_POINTER), word(0), word(locality), word(1)])
