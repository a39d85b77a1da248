"""Traced matrices of fixed size, whose rows become SIMD vectors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from llvmlite import ir

from .trace import FLAGS, INTEGER, REAL, Scalar, builder, loop, lower, recording

_LANE = ir.IntType(32)
# Unrolled code keeps small matrices in registers. Past this many operations it only slows compilation.
_UNROLL_LIMIT = 72
_LONGEST_UNROLLED_SUM = 24
_VECTOR_REGISTERS = 16

# A row in registers.
Row = list[ir.Value]


def _pieces(columns: int) -> list[tuple[int, int]]:
    """The start and width of each vector in a row. LLVM handles widths other than 1, 2 and 4 badly."""
    pieces = [(start, 4) for start in range(0, columns - 3, 4)]
    return pieces + [(columns & ~3, 2)] * (columns % 4 > 1) + [(columns - 1, 1)] * (columns % 2)


def _splat(number: Scalar | float, columns: int) -> Row:
    single = builder().insert_element(ir.VectorType(REAL, 1)(ir.Undefined), lower(number), _LANE(0))
    widths = [width for _, width in _pieces(columns)]
    vectors = {
        w: builder().shuffle_vector(single, single, ir.VectorType(_LANE, w)(None)) for w in sorted({*widths})
    }
    return [vectors[width] for width in widths]


def _operate(operation: str, left: Row, right: Row) -> Row:
    return [getattr(builder(), operation)(a, b, flags=FLAGS) for a, b in zip(left, right, strict=True)]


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

    @classmethod
    def of(cls, entries: list[Any], rows: int) -> Matrix:
        """From a formula's result, row after row."""
        result = cls.empty(rows, len(entries) // rows)
        for place, entry in enumerate(entries):
            result.put(*divmod(place, result.shape[1]), entry)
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

    def entries(self) -> list[Scalar]:
        return [self.item(i, j) for i in range(self.shape[0]) for j in range(self.shape[1])]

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
        if not other.has_contiguous_rows():
            other = other.clone()
        result = Matrix.empty(rows, columns)

        vectors = len(_pieces(columns))
        unroll = rows * inner * vectors <= _UNROLL_LIMIT
        # Several rows at a time share each load from the right-hand matrix.
        height = max(h for h in range(1, max((_VECTOR_REGISTERS - 1) // vectors, 2)) if rows % h == 0)

        def terms(top: Any, k: Any) -> list[Row]:
            right = other._load(k)
            return [_operate("fmul", _splat(self.item(top + i, k), columns), right) for i in range(height)]

        for band in loop(0, rows // height, unroll=unroll):
            top = band * height
            totals = terms(top, 0)
            if inner <= _LONGEST_UNROLLED_SUM:
                for k in range(1, inner):
                    totals = [_operate("fadd", *pair) for pair in zip(totals, terms(top, k), strict=True)]
            else:
                running = Matrix.empty(height, columns)
                for i, total in enumerate(totals):
                    running._store(i, total)
                for k in loop(1, inner):
                    for i, term in enumerate(terms(top, k)):
                        running._store(i, _operate("fadd", running._load(i), term))
                totals = [running._load(i) for i in range(height)]
            for i, total in enumerate(totals):
                result._store(top + i, total)
        return result

    def _combine(self, operation: str, other: Any, result: Matrix) -> Matrix:
        for i in self._rows():
            result._store(i, _operate(operation, self._load(i), self._broadcast(other, i)))
        return result

    def _broadcast(self, source: Any, i: Any) -> Row:
        """Row i of a number, a row or a matrix, stretched to this shape."""
        if not isinstance(source, Matrix):
            return _splat(source, self.shape[1])
        if source.shape not in (self.shape, (1, self.shape[1])):
            raise ValueError(f"Cannot combine matrices of shapes {self.shape} and {source.shape}.")
        return source._load(i if source.shape[0] > 1 else 0)

    def _rows(self) -> Iterator[Any]:
        return loop(0, self.shape[0], unroll=self.shape[0] * self.shape[1] <= _UNROLL_LIMIT)

    def has_contiguous_rows(self) -> bool:
        return self.strides[1] == 1 or self.shape[1] == 1

    def _address_of(self, row: Any, column: Any) -> ir.Value:
        offset = row * self.strides[0] + column * self.strides[1]
        return builder().gep(self.address, [lower(offset, INTEGER)], inbounds=True)

    def _vector_address(self, i: Any, start: int, width: int) -> ir.Value:
        return builder().bitcast(self._address_of(i, start), ir.VectorType(REAL, width).as_pointer())

    def _load(self, i: Any) -> Row:
        row = []
        for start, width in _pieces(self.shape[1]):
            if self.has_contiguous_rows():
                vector = builder().load(self._vector_address(i, start, width), align=8)
            else:
                vector = ir.VectorType(REAL, width)(ir.Undefined)
                for j in range(width):
                    vector = builder().insert_element(vector, self.item(i, start + j).value, _LANE(j))
            row.append(vector)
        return row

    def _store(self, i: Any, row: Row) -> None:
        for (start, width), vector in zip(_pieces(self.shape[1]), row, strict=True):
            if self.has_contiguous_rows():
                builder().store(vector, self._vector_address(i, start, width), align=8)
            else:
                for j in range(width):
                    builder().store(
                        builder().extract_element(vector, _LANE(j)), self._address_of(i, start + j)
                    )
