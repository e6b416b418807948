"""The loops over blocks of columns, which Numba compiles on first use and keeps on disk.

A row of a block is one SIMD vector, so an entry of a sparse matrix costs one instruction for all
columns. Numba does not find that by itself, and plain loops take twice as long.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, models, register_model
from numpy.typing import NDArray

from bayes_fem.linalg.column_matrix import COLUMNS


class _Row(types.Type):
    """Numba's type for a row of a block, held in registers."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(f"Row({dtype})")


@register_model(_Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: _Row) -> None:
        entry = manager.lookup(row.dtype).get_value_type()
        super().__init__(manager, row, ir.VectorType(entry, COLUMNS))


def _address(context: Any, builder: Any, kind: types.Array, block: Any, index: Any) -> Any:
    first = context.make_array(kind)(context, builder, block).data
    row = context.get_value_type(_Row(kind.dtype))
    return builder.gep(builder.bitcast(first, row.as_pointer()), [index])


@intrinsic
def _zero(_: Any, block: types.Array) -> Any:
    """A row of zeros with the precision of a block."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return context.get_value_type(signature.return_type)(None)

    return _Row(block.dtype)(block), emit


@intrinsic
def _load(_: Any, block: types.Array, index: types.Integer) -> Any:
    """block[index]."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, block, *given), align=1)

    return _Row(block.dtype)(block, types.intp), emit


@intrinsic
def _store(_: Any, block: types.Array, index: types.Integer, row: _Row) -> Any:
    """block[index] = row."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> None:
        builder.store(given[2], _address(context, builder, block, *given[:2]), align=1)

    return types.none(block, types.intp, row), emit


@intrinsic
def _plus(_: Any, total: _Row, factor: types.Float, row: _Row) -> Any:
    """total + factor · row."""

    def emit(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        total, factor, row = given
        first = builder.insert_element(row, factor, ir.IntType(32)(0))
        factors = builder.shuffle_vector(first, row, ir.VectorType(ir.IntType(32), COLUMNS)(None))
        return builder.fadd(total, builder.fmul(factors, row, flags=["fast"]), flags=["fast"])

    return row(row, row.dtype, row), emit


def _compiled(arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Compile for both precisions, given Numba's types of the arguments with `real` for either."""
    # With one order of compiling, jobs that fill the cache at the same time write the same files.
    signatures = [f"void({arguments.replace('real', kind)})" for kind in ("float32", "float64")]

    def compiled(loop: Callable[..., None]) -> Callable[..., None]:
        try:
            return njit(signatures, cache=True)(loop)
        except (RuntimeError, OSError):
            # No folder for the cache can be written.
            return njit(signatures)(loop)

    return compiled


_MATRIX, _BLOCK = "uint32[::1], uint32[::1], uint32[::1], real[::1]", "real[:, ::1]"


@_compiled(f"{_MATRIX}, {_BLOCK}, real, {_BLOCK}, real, {_BLOCK}")
def multiply(
    starts: NDArray,
    stops: NDArray,
    columns: NDArray,
    entries: NDArray,
    x: NDArray,
    factor: float,
    base: NDArray,
    weight: float,
    out: NDArray,
) -> None:
    """out = factor · A x + weight · base, where each row of A has the entries start to stop."""
    for i in range(len(out)):
        total = _zero(x)
        for k in range(starts[i], stops[i]):
            total = _plus(total, entries[k], _load(x, columns[k]))
        total = _plus(_zero(x), factor, total)
        _store(out, i, _plus(total, weight, _load(base, i)) if weight else total)


@_compiled(f"{_MATRIX}, real[::1], {_BLOCK}, {_BLOCK}, boolean")
def sweep(
    starts: NDArray,
    diagonals: NDArray,
    columns: NDArray,
    entries: NDArray,
    scales: NDArray,
    rhs: NDArray,
    x: NDArray,
    is_backward: bool,
) -> None:
    """Gauss–Seidel for A x = rhs: backward in place, or forward from zero whatever x holds.

    `diagonals` has the place of each row's diagonal entry, and `scales` its reciprocal.
    """
    for step in range(len(x)):
        i, total = len(x) - 1 - step if is_backward else step, _zero(x)
        for k in range(starts[i], diagonals[i]):
            total = _plus(total, entries[k], _load(x, columns[k]))
        if is_backward:
            # The row that was written last is read last, so that the others need not wait for it.
            for k in range(starts[i + 1] - 1, diagonals[i], -1):
                total = _plus(total, entries[k], _load(x, columns[k]))
        _store(x, i, _plus(_plus(_zero(x), scales[i], _load(rhs, i)), -scales[i], total))


@_compiled(f"{_BLOCK}, real, {_BLOCK}, real, {_BLOCK}")
def advance(x: NDArray, momentum: float, step: NDArray, length: float, guess: NDArray) -> None:
    """step = momentum · step + length · guess, and then x += step."""
    for i in range(len(x)):
        row = _plus(_plus(_zero(x), momentum, _load(step, i)), length, _load(guess, i))
        _store(step, i, row)
        _store(x, i, _plus(_load(x, i), 1.0, row))
