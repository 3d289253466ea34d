"""The instructions of ptx.py that a whole warp runs, by the PTX manual's layouts."""

import re

import ml_dtypes
import numpy as np

WORD = np.dtype("u4")
ELEMENTS = {
    "f16": "f2",
    "bf16": ml_dtypes.bfloat16,
    "s8": "i1",
    "u8": "u1",
    "f32": "f4",
    "s32": "i4",
}
GROUP, IN_GROUP = np.divmod(np.arange(32)[:, None], 4)


def operand_cells(rows, each, registers):
    """Where each lane's values lie in a matrix whose columns are the sum.

    A lane's group names the row. Its next register is eight rows down, if the matrix has 16, and
    after that further along the sum.
    """
    register, element = np.divmod(np.arange(registers * each), each)
    along, down = np.divmod(register, rows // 8)
    return GROUP + 8 * down, (IN_GROUP + 4 * along) * each + element


class TensorInstructions:
    def _fragments(self, operand, name):
        values = self.gather(operand, WORD).view(ELEMENTS[name]).astype(np.float64)
        return values.reshape(-1, 32, values.shape[1])

    def _set_sums(self, to, values, name):
        self.scatter(to, values.reshape(len(self.block), -1).astype(ELEMENTS[name]))

    def _ldmatrix(self, to, source):
        assert "x4" in self.words
        lines = self.access("shared", self.address(source, "shared"), 16).view("u2")
        matrices = lines.reshape(-1, 4, 8, 8)
        matrices = matrices.swapaxes(2, 3) if "trans" in self.words else matrices
        by_lane = matrices.reshape(-1, 4, 32, 2).swapaxes(1, 2).reshape(-1, 8)
        self.scatter(to, np.ascontiguousarray(by_lane).view(WORD))

    def _mma(self, to, a, b, c):
        shape, *orders, sum_type, a_type, b_type, _ = self.words[3:]
        assert orders == ["row", "col"]
        m, n, k = map(int, re.findall(r"\d+", shape))

        def matrix(operand, name, rows):
            values, each = self._fragments(operand, name), 4 // np.dtype(ELEMENTS[name]).itemsize
            whole = np.full((len(values), rows, k), np.nan)
            whole[:, *operand_cells(rows, each, values.shape[2] // each)] = values
            return whole

        product = matrix(a, a_type, m) @ matrix(b, b_type, n).swapaxes(1, 2)
        cells = operand_cells(m, 2, m // 8)
        self._set_sums(to, self._fragments(c, sum_type) + product[:, *cells], sum_type)

    def _wmma(self, *operands):
        """Its layouts are secret. Here a fragment is its lines as they lay, half a line a lane."""
        if self.words[1] == "mma":
            (to, a, b, c), (a_order, b_order, _, sum_type, *more) = operands, self.words[4:]
            name = more[0] if len(more) > 1 else "f16"
            left, right = (self._fragments(x, name)[..., :8].reshape(-1, 16, 16) for x in (a, b))
            left, right = (
                x if order == "row" else x.swapaxes(1, 2)
                for x, order in ((left, a_order), (right, b_order))
            )
            product = (left @ right).reshape(-1, 32, 8)
            return self._set_sums(to, self._fragments(c, sum_type) + product, sum_type)
        storing, size = self.words[1] == "store", np.dtype(ELEMENTS[self.words[-1]]).itemsize
        (place, registers), pitch = operands[:2][:: 1 if storing else -1], operands[2]
        start, pitch = self.address(place, "shared"), self.get(pitch, WORD) * size
        assert not (start[self.on] % min(32, 16 * size)).any()
        held = 8 if size == 1 else 32  # bytes of a fragment in each lane
        assert not (pitch[self.on] % max(16, held)).any(), "a misaligned stride"
        line, half = np.divmod(self.thread % 32, 2)
        at, counted = start + line * pitch + half * 8 * size, self.conflicts[self.place]
        if storing:
            other = np.arange(len(at)) ^ 5  # no kernel may count on which lane writes what
            sums = self.gather(registers, WORD)[other]
            self.access("shared", at[other], 16, sums[:, :4].copy())
            self.access("shared", at[other] + 16, 16, sums[:, 4:].copy())
        else:
            words = self.access("shared", at, 8 * size).view(WORD)
            self.scatter(registers, np.tile(words, (1, size)))  # float16 is held twice
        self.conflicts[self.place] = counted  # nothing is known of them either
        return None
