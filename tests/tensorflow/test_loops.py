"""Loops over tensors, and state whose shape or length changes."""

import numpy as np
import pytest
import tensorflow as tf

import stagelift
from tests.tensorflow.support import agrees, operations, staged

VECTOR, MATRIX = tf.TensorSpec([None]), tf.TensorSpec([None, 2])
ROWS = np.float32([[1, 2], [3, -4], [5, 6]])


def test_range_with_a_step_and_a_break():
    @agrees((2, 20, 3), (9, 0, -2), (5, 5, 1), (0, 2**30, 1))
    def _(start, stop, step):
        total, last = 0, -1
        for i in tf.range(start, stop, step):
            if i > 12:
                break
            total, last = total + i, i
        return total, last


def test_long_static_range_is_one_loop():
    @agrees(1.0, 2.0)
    def graph(x):
        count = 0
        for i in tf.range(5000):
            x, count = x + tf.cast(i % 3, tf.float32), count + 1
        return x, count

    assert len(operations(graph)) < 100


def test_short_static_loop_keeps_its_python_list():
    @agrees(np.arange(40, dtype=np.float32))
    def _(xs):
        doubled = []
        for x in xs:
            doubled.append(2 * x)
        return tf.stack(doubled[::-3])


def test_unknown_length():
    @agrees(ROWS, ROWS[:1], specs=[MATRIX])
    def _(rows):
        total = 0.0
        for i, (row, mirrored) in enumerate(zip(rows, reversed(rows)), 1):
            total += i * row * mirrored
        return total, len(rows), sum(a * b for a, b in rows), [1.0, 2.0][len(rows) % 2]


def test_unpacking():
    @agrees(ROWS)
    def _(rows):
        (a, b), *others = rows
        count, width = tf.shape(rows)
        return a * b, tf.maximum(*others), [x + y for x, y in rows], count * width


def test_eager_tensor_and_unknown_rank():
    table = tf.constant([1.0, 2.0, 3.0])

    @agrees(2.5, [0.5], specs=[tf.TensorSpec(None)])
    def _(x):
        below = 0
        for entry in table:
            if entry < x:
                below += 1
        return below, x.shape.rank


def test_unknown_sizes_read_as_they_do_eagerly():
    @agrees(ROWS, ROWS[:1], specs=[MATRIX])
    def _(x):
        count, width = x.shape
        marks = tf.zeros(x.shape) + tf.ones(x.shape[:1] + [1])
        declared = tf.ensure_shape(x, [count, width])
        declared.set_shape(x.shape)
        facts = x.shape[0] is None, x.shape[0] == 3, x.shape == (1, 2), x.shape.num_elements()
        sizes = x.get_shape().as_list(), sum(i for i in range(x.shape[0]))
        return tf.reshape(declared, [count * width]) / count, marks, facts, sizes, x[: count - 1]


def test_carry_whose_shape_changes():
    @agrees(4, 0)
    def _(n):
        sequence, grid = tf.constant([1]), tf.ones([1, 1, 2])
        for _ in tf.range(n):
            sequence = tf.concat([sequence, [sequence[-1] * 2 + sequence.shape[0]]], 0)
            grid = tf.pad(grid, [[0, 1], [1, 0], [0, 0]])
        assert type(grid.shape[2]) is int
        return sequence, grid


def test_arms_of_different_shapes_are_not_broadcast():
    @agrees(1.0, -1.0)
    def _(x):
        short, long = tf.fill([1], x), tf.fill([3], x)
        return short if x > 0 else long, max(x, 0.0) if x > 0 else long, (x > 0) and long[0]


def test_number_and_array_on_different_paths():
    @agrees(1.0, -1.0, 5.0)
    def _(x):
        y = tf.fill([2], x) if x > 0 else 1.0
        if x > 3:
            y = 2.0
        return tf.size(y), tf.reduce_sum(y)


@pytest.mark.parametrize("xla", [False, True], ids=["plain", "xla"])
def test_tensor_array(xla):
    @agrees((ROWS, 1.0), (ROWS * -1, 9.0), jit_compile=xla)
    def _(rows, limit):
        states, state = tf.TensorArray(tf.float32, size=3), tf.zeros(2)
        i = tf.constant(0)
        while i < tf.shape(rows)[0]:
            state = tf.tanh(state + rows[i])
            if rows[i, 0] > limit:
                states = states.write(i, state)
            else:
                states = states.write(i, -state)
            i += 1
        stacked = states.stack()
        assert stacked.shape == (3, 2)
        return stacked, states.size()


def test_growing_tensor_array_made_in_a_branch():
    @agrees(6, 1)
    def _(n):
        if n > 2:
            found = tf.TensorArray(tf.int32, size=n - n, dynamic_size=True).write(0, 7)
        else:
            found = tf.TensorArray(tf.int32, size=0, dynamic_size=True)
        for i in tf.range(n):
            if i % 2 == 0:
                found = found.write(found.size(), i)
        return found.stack()


def test_a_tensor_array_write_needs_no_assignment():
    def record(log, i):
        if i % 2 == 0:
            log.write(log.size(), i)

    @agrees(5, 2)
    def _(n):
        log = tf.TensorArray(tf.int32, size=0, dynamic_size=True)
        alias = log
        log.write(0, -1)
        for i in tf.range(n):
            record(log, i)
        last = tf.cond(n > 3, lambda: log.write(0, 7), lambda: log.write(0, 8))
        return last.stack()[0], alias.size()


def test_seeded_draws_differ_between_regions():
    def program(x):
        return [tf.random.normal([]) if x > 0 else x for _ in range(3)]

    tf.random.set_seed(0)
    try:
        draws = staged(program)(tf.constant(1.0))
    finally:
        tf.random.set_seed(None)
    assert len({float(draw) for draw in draws}) == 3


def test_list_of_any_length():
    @agrees(27, 1, 6)
    def _(n):
        path, odd = [n], [0]
        while path[-1] != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            path.append(n)
            if n % 2:
                odd += [len(path)]
        both = path + odd
        facts = len(path), max(path), 16 in path, 17 in path, path[len(path) // 2], sum(both)
        return tf.stack(path), tf.convert_to_tensor(odd), tf.reduce_max(both), facts


def test_list_as_a_stack():
    @agrees(5, 0)
    def _(n):
        pending, visited = [(n, 0)], []
        while pending:
            value, depth = pending.pop()
            visited.append(value * 10 + depth)
            if value > 1:
                pending.extend([(value - 1, depth + 1), (value - 2, depth + 1)])
        visited[0] = -1
        return tf.stack(visited)


def test_list_items_of_changing_shape_and_type():
    @agrees(3, 1)
    def _(n):
        blocks, numbers = [], []
        for i in range(n):
            blocks.append(tf.ones([i + 1, 2]) * i)
            numbers.append(i)
        for i in range(n):
            numbers.append(i / 2)
        turned = [tf.transpose(block) for block in blocks]
        sums = [tf.reduce_sum(block, 0) for block in blocks]
        joined = tf.concat(blocks, axis=0), tf.concat(turned, -1), tf.stack(sums, axis=1)
        return joined, tf.add_n(sums), tf.stack(numbers), np.mean(numbers)


def test_list_of_any_length_prints(capsys):
    def program(n):
        print([(i, i / 2) for i in range(n)])

    graph = staged(program)
    graph(tf.constant(2)), graph(tf.constant(0))
    assert capsys.readouterr().out == "[(0, 0.0), (1, 0.5)]\n[]\n"


def test_list_of_any_length_is_not_a_structure():
    def program(n):
        return tf.nest.map_structure(tf.size, [tf.ones(2) for _ in range(n)])

    with pytest.raises(stagelift.StagingError, match="length depends on a traced value"):
        staged(program)(tf.constant(2))


def test_ragged_state():
    first, second = tf.ragged.constant([[1.0, 2.0], [], [3.0]]), tf.ragged.constant([[9.0]])

    @agrees(first, second, specs=[tf.RaggedTensorSpec([None, None], tf.float32)])
    def _(lines):
        longest = 0
        for line in lines:
            longest = max(longest, len(line))
        while tf.reduce_sum(lines) < 30:
            lines = tf.concat([lines, lines * 2], 0)
        return lines if longest > 1 else lines[:, :1], longest


def test_sparse_state():
    @agrees(1.0, 50.0)
    def _(x):
        matrix = tf.sparse.SparseTensor([[0, 0]], [x], [2, 3])
        while tf.sparse.reduce_sum(matrix) < 10:
            matrix = tf.sparse.add(matrix, tf.sparse.SparseTensor([[1, 2]], [4.0], [2, 3]))
        if x < 2:
            matrix = tf.sparse.concat(0, [matrix, matrix])
        return matrix, tf.sparse.to_dense(matrix)


def test_extension_type_and_string_state():
    class Masked(tf.experimental.ExtensionType):
        values: tf.Tensor
        mask: tf.Tensor

    @agrees(3, 0)
    def _(n):
        state, label = Masked(tf.ones(2), tf.constant([True, False])), tf.constant("")
        for i in tf.range(n):
            state = Masked(state.values * 2, ~state.mask)
            label += "odd" if i % 2 else "even"
        return state.values, state.mask, label


def test_a_str_that_a_loop_joins_with_string_tensors():
    @agrees(["the", "?", "cat"], ["?", "?", "é"])
    def _(words):
        line, marks = "> ", ""
        for word in words[: tf.size(words)]:
            line += "<unknown> " if word == "?" else word + " "
            for _ in tf.range(tf.strings.length(word)):
                marks += "-" if word == "?" else word
        return tf.strings.join([line, marks])


def test_python_numbers_take_the_other_operands_dtype():
    @agrees(np.float64(9.0)[None], np.float64(0.5)[None])
    def _(x):
        steps, rate = 0, 1.0
        while x[0] > 1:
            x, steps, rate = x / 2, steps + 1, rate / 2
        mixed = x * steps, steps * x, x**rate, tf.maximum(x, steps), tf.maximum(steps, x)
        made = tf.constant(steps, tf.float32), tf.constant([steps, 0.5]), tf.stack([steps, rate])
        return mixed, made, tf.cast(3, tf.int64) + steps, tf.fill([steps], rate)


def test_sums_of_one_tensor_survive_the_graph_optimizer():
    @agrees(1.5, 3.0)
    def _(x):
        first, second, y = 0, 0 + x, x
        if x < 2:
            first, second = sum([x, x, x]), second + x
        while y < 20:
            y = y * 1 + y + y
        return first, second, y
