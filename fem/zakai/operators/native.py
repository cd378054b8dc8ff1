"""Calls the loops of `kernels` as plain machine code. Numba compiles each once; later runs need not wait for Numba."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from zakai.operators import LANES


class Kernel:
    """A kernel with its `first` arguments given. All are integers, floats and C-contiguous arrays.

    The rest must be of the same types in every call.
    """

    def __init__(self, name: str, *first: Any) -> None:
        self._name, self._first = name, first  # which keeps the arrays alive
        self._call: Any = None

    def __call__(self, *rest: Any) -> int:
        if self._call is None:
            kinds = tuple(map(_kind, (*self._first, *rest)))
            self._call = partial(_function(self._name, kinds), *_values(self._first))
        return self._call(*_values(rest))


def _kind(argument: Any) -> str:
    return (
        argument.dtype.char if isinstance(argument, np.ndarray) else "float" if isinstance(argument, float) else "int"
    )


def _values(arguments: tuple[Any, ...]) -> list[Any]:
    return [_address(a) if isinstance(a, np.ndarray) else a for a in arguments]


def _address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data


def host() -> tuple[str, str]:
    """The processor's name and features."""
    from llvmlite import binding as llvm

    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def _function(name: str, kinds: tuple[str, ...]) -> Any:
    import llvmlite
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(*host(), opt=3, jit=True)
    key = (
        repr((kinds, LANES, host(), llvmlite.__version__)).encode()
        + Path(__file__).with_name("kernels.py").read_bytes()
    )
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zakai")
    path = folder / f"{name}-{sha256(key).hexdigest()[:32]}.o"
    try:
        code = path.read_bytes()
    except OSError:
        code = machine.emit_object(_module(name, kinds))
        with suppress(OSError):  # a cache that cannot be written only costs time
            folder.mkdir(parents=True, exist_ok=True)
            with open(draft := path.with_suffix(f".{os.urandom(8).hex()}"), "wb") as file:
                file.write(code)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    types: list[Any] = [{"int": ctypes.c_int64, "float": ctypes.c_double}.get(kind, ctypes.c_void_p) for kind in kinds]
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *types)(engine.get_function_address("entry"))
    vars(function)["engine"] = engine  # which owns the code
    return function


def _module(name: str, kinds: tuple[str, ...]) -> Any:
    """The kernel's LLVM module, whose function `entry` takes pointers for arrays."""
    import numba
    from llvmlite import binding as llvm

    from zakai.operators import kernels

    numbers = {"int": numba.int64, "float": numba.float64}
    types = [numbers.get(kind) or numba.types.CPointer(numba.from_dtype(np.dtype(kind))) for kind in kinds]
    function = numba.cfunc(numba.int64(*types), **kernels.OPTIONS)(getattr(kernels, name))
    module = llvm.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name).name = "entry"
    # Numba's own functions would report an exception, which no kernel raises.
    for needed in [f.name for f in module.functions if f.is_declaration and f.name.startswith("numba_")]:
        module.link_in(llvm.parse_assembly(f"define void @{needed}() {{ unreachable }}"))
    return module
