"""Traced matrices of fixed size, whose rows become SIMD vectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from .trace import FLAGS, INTEGER, REAL, Scalar, builder, loop, lower, recording

_LANE = ir.IntType(32)
# Unrolled code keeps small matrices in registers. Past this many operations it only slows compilation.
UNROLL_LIMIT = 72
_LONGEST_UNROLLED_SUM = 32


def _splat(value: ir.Value, width: int) -> ir.Value:
    single = builder().insert_element(ir.VectorType(REAL, 1)(ir.Undefined), value, _LANE(0))
    return builder().shuffle_vector(single, single, ir.VectorType(_LANE, width)(None))


class Matrix:
    """A strided view of memory, with the operators of a tensor whose last two axes are a matrix."""

    def __init__(self, address: ir.Value, shape: tuple[int, int], strides: tuple[int, int] | None = None):
        self.address = address
        self.shape = shape
        self.strides = strides or (shape[1], 1)

    @classmethod
    def empty(cls, rows: int, columns: int) -> Matrix:
        return cls(recording.get().allocate(rows * columns), (rows, columns))

    @classmethod
    def zeros(cls, rows: int, columns: int) -> Matrix:
        result = cls.empty(rows, columns)
        result[...] = 0.0
        return result

    @classmethod
    def eye(cls, size: int) -> Matrix:
        result = cls.zeros(size, size)
        result.diagonal()[...] = 1.0
        return result

    @property
    def mT(self) -> Matrix:
        return Matrix(self.address, self.shape[::-1], self.strides[::-1])

    def diagonal(self) -> Matrix:
        """The diagonal, as a column that shares this memory."""
        return Matrix(self.address, (self.shape[0], 1), (sum(self.strides), 1))

    def view(self, rows: int, columns: int, offset: Any = 0) -> Matrix:
        """Contiguous memory read in another shape, from `offset` numbers in."""
        return Matrix(builder().gep(self.address, [lower(offset, INTEGER)], inbounds=True), (rows, columns))

    def row(self, index: Any) -> Matrix:
        return Matrix(self._address_of(index, 0), (1, self.shape[1]), self.strides)

    def item(self, row: Any = 0, column: Any = 0) -> Scalar:
        return Scalar(builder().load(self._address_of(row, column)))

    def put(self, row: Any, column: Any, number: Scalar | float) -> None:
        builder().store(lower(number), self._address_of(row, column))

    def clone(self) -> Matrix:
        result = Matrix.empty(*self.shape)
        result[...] = self
        return result

    def sum(self) -> Scalar:
        totals = Matrix.zeros(1, self.shape[1])
        for i in self._rows():
            totals += self.row(i)
        return sum((totals.item(0, j) for j in range(1, self.shape[1])), totals.item())

    def __getitem__(self, key: Any) -> Matrix:
        """`matrix[..., rows, columns]` with two slices, or `matrix[...]`."""
        if key is Ellipsis:
            return self
        rows, columns = (range(size)[part] for size, part in zip(self.shape, key[1:], strict=True))
        return Matrix(self._address_of(rows.start, columns.start), (len(rows), len(columns)), self.strides)

    def __setitem__(self, key: Any, source: Any) -> None:
        target = self[key]
        for i in target._rows():
            target._store(i, target._broadcast(source, i))

    def __add__(self, other: Any) -> Matrix:
        return self._combine("fadd", other, Matrix.empty(*self.shape))

    def __sub__(self, other: Any) -> Matrix:
        return self._combine("fsub", other, Matrix.empty(*self.shape))

    def __mul__(self, other: Any) -> Matrix:
        return self._combine("fmul", other, Matrix.empty(*self.shape))

    __rmul__ = __mul__

    def __iadd__(self, other: Any) -> Matrix:
        return self._combine("fadd", other, self)

    def __isub__(self, other: Any) -> Matrix:
        return self._combine("fsub", other, self)

    def __matmul__(self, other: Matrix) -> Matrix:
        (rows, inner), (other_rows, columns) = self.shape, other.shape
        if inner != other_rows:
            raise ValueError(f"Cannot multiply matrices of shapes {self.shape} and {other.shape}.")
        if columns == 1 and rows > 1 and self.strides[0] == 1:
            return (other.mT @ self.mT).mT
        if not other._has_contiguous_rows():
            other = other.clone()
        result = Matrix.empty(rows, columns)

        def term(i: Any, k: Any) -> ir.Value:
            return builder().fmul(_splat(self.item(i, k).value, columns), other._load(k), flags=FLAGS)

        for i in loop(0, rows, unroll=rows * inner * -(-columns // 4) <= UNROLL_LIMIT):
            row = term(i, 0)
            if inner <= _LONGEST_UNROLLED_SUM:
                for k in range(1, inner):
                    row = builder().fadd(row, term(i, k), flags=FLAGS)
                result._store(i, row)
            else:
                total = Matrix.empty(1, columns)
                total._store(0, row)
                for k in loop(1, inner):
                    total._store(0, builder().fadd(total._load(0), term(i, k), flags=FLAGS))
                result._store(i, total._load(0))
        return result

    def _combine(self, operation: str, other: Any, result: Matrix) -> Matrix:
        for i in self._rows():
            row = getattr(builder(), operation)(self._load(i), self._broadcast(other, i), flags=FLAGS)
            result._store(i, row)
        return result

    def _broadcast(self, source: Any, i: Any) -> ir.Value:
        """Row i of a number, a row or a matrix, stretched to this shape."""
        if not isinstance(source, Matrix):
            return _splat(lower(source), self.shape[1])
        if source.shape not in (self.shape, (1, self.shape[1])):
            raise ValueError(f"Cannot combine matrices of shapes {self.shape} and {source.shape}.")
        return source._load(i if source.shape[0] > 1 else 0)

    def _rows(self) -> Iterator[Any]:
        return loop(0, self.shape[0], unroll=self.shape[0] * self.shape[1] <= UNROLL_LIMIT)

    def _has_contiguous_rows(self) -> bool:
        return self.strides[1] == 1 or self.shape[1] == 1

    def _address_of(self, row: Any, column: Any) -> ir.Value:
        offset = row * self.strides[0] + column * self.strides[1]
        return builder().gep(self.address, [lower(offset, INTEGER)], inbounds=True)

    def _row_address(self, i: Any) -> ir.Value:
        return builder().bitcast(self._address_of(i, 0), ir.VectorType(REAL, self.shape[1]).as_pointer())

    def _load(self, i: Any) -> ir.Value:
        if self._has_contiguous_rows():
            return builder().load(self._row_address(i), align=8)
        row = ir.VectorType(REAL, self.shape[1])(ir.Undefined)
        for j in range(self.shape[1]):
            row = builder().insert_element(row, self.item(i, j).value, _LANE(j))
        return row

    def _store(self, i: Any, row: ir.Value) -> None:
        if self._has_contiguous_rows():
            builder().store(row, self._row_address(i), align=8)
            return
        for j in range(self.shape[1]):
            builder().store(builder().extract_element(row, _LANE(j)), self._address_of(i, j))
