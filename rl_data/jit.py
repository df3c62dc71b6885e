"""The decorator for every numba kernel, and the machine operations that they share."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import extending
from numba.core import cgutils

# Numba notices changes to a kernel's own file only. Naming the cache after the shared callees covers the rest.
_SHARED = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in ("jit.py", "boundary.py")))
_BYTE_POINTER = ir.IntType(8).as_pointer()
intrinsic: Any = extending.intrinsic  # Its declared type keeps the first argument, which callers do not pass.


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use, cached on disk where any cache folder is writable."""
    function.__qualname__ += f"_{_SHARED:x}"
    try:
        return numba.njit(function, cache=True, nogil=True, error_model="numpy")
    except RuntimeError:
        return numba.njit(function, nogil=True, error_model="numpy")


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """memcpy between two addresses. A short copy is two overlapping moves of fixed size, which need no call."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, origin = (builder.inttoptr(address, _BYTE_POINTER) for address in args[:2])
        length, done = args[2], builder.append_basic_block()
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

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTE_POINTER), word(0), word(3), word(1)])

    return numba.void(numba.int64), generate
