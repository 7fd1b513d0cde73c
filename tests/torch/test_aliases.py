"""A write in place is seen through every name that eager PyTorch would show it through."""

import copy

import numpy as np
import pytest
import torch

import stagelift
from tests.torch.support import Function, assert_agrees, compiled, decomposed, exported, in_onnx

UP, DOWN, SMALL = [1.0, 2.0, 3.0], [-3.0, 1.0, -2.0], [0.25, 0.125, 0.5]


def write_in_a_branch(x):
    y = x * 1
    alias, view = y, y[1:]
    if x.sum() > 0:
        view += 1
        y[0] = y[1] * 2
    return y, alias, view


def argument_changed_in_a_loop(x):
    while x.abs().sum() > 1:
        x *= 0.5
    return x + 0


def argument_changed_until_rebound(x):
    while x.abs().sum() > 1:
        if x.max() > 1:
            x *= 0.5
        else:
            x = x / 3
    return x + 0


def write_through_a_chosen_name(x):
    a, b = x * 1, x * 2
    chosen = a if x.sum() > 0 else b
    chosen += 10
    return a, b


def write_reaches_a_chosen_name(x):
    a = x * 1
    chosen = a
    if x.sum() > 0:
        chosen = a.exp()
    a.mul_(3)
    return chosen


def two_names_for_one_new_tensor(x):
    if x.sum() > 0:
        a = b = x * 2
    else:
        a, b = x * 3, x * 4
    a += 1
    return a, b


def aliases_on_the_first_trip_only(x):
    r = x * 1
    p = r
    while r.abs().sum() > 1:
        r -= 0.5 * p
        p = r + 0.25 * p
    return r, p


def buffers_swapped_every_trip(x):
    first, second = x * 1, x * 0
    old, new = first, second
    while old.abs().sum() > 1:
        new.copy_(old * 0.5)
        old, new = new, old
    return first, second


def previous_is_current(x):
    x, previous, moved = x * 1, x * 0, x.sum() * 0
    while x.abs().sum() > 1:
        x *= 0.5
        moved = moved + (x - previous).sum()
        previous = x
    return moved


def chosen_view(x):
    y = x * 1
    part = y[:2] if x.sum() > 0 else y[1:]
    part *= 2
    y[1] = 7.0
    return y, part


def overlapping_chosen_views(x):
    y = x * 1
    left = y[:2] if x.sum() > 0 else y[1:]
    right = y[1:] if x[0] < 0.5 else y[:2]
    left += 1
    return right


def row_at_a_traced_index(x):
    table, i = x[:, None] * x, x.argmax()
    table[i][x.argmin()] = 5.0
    row = table[i]
    table[i, 1] += 1
    row *= 2
    return table, row


def swap_of_views(x):
    y, i, j = x * 1, x.argmax(), x.argmin()
    y[i], y[j] = y[j], y[i]
    return y


def list_item_at_a_traced_index(x):
    sums = [x * 1, x * 2, x * 3]
    kept = sums[2]
    sums[x.argmax()] += 1
    return sums, kept


def history_of_one_tensor(x):
    x, history = x * 1, []
    for _ in range(4):
        history.append(x)
        x *= 0.5
        if x.abs().sum() < 1:
            break
    return sum(history)


def number_read_before_a_write(x):
    count, done = x.argmax(), x.sum() > 0
    number = count.item()
    if done:
        done.logical_not_()
        count += 5
    if done:
        count += 100
    return number, count, done


def number_read_from_a_chosen_name(x):
    a = x.sum()
    chosen = a if a > 0 else x.max()
    before = chosen.item()
    a += 1
    return before, chosen.item()


def updated_by_a_number_or_a_choice(x):
    y = x * 1
    alias, scale, bias = y, 2.0 if x.sum() > 0 else 3.0, None if x.sum() > 99 else x
    y *= scale
    y += bias
    return alias


def number_on_one_path(x):
    total = x.sum() if x.sum() > 0 else 0.0
    before = total
    total += 1
    return before * 1.0, total


def literal_changed_in_a_loop(x):
    position, total = torch.tensor(0), x.sum() * 0
    while total < 4 and position < 3:
        total = total + x.narrow(0, position, 1).sum()
        position.add_(1)
    return total, int(position)


def out_argument_and_methods(x):
    y = torch.zeros(3)
    if x.sum() > 0:
        torch.add(x.detach(), 1, out=y)
        y.clamp_(max=3.5).masked_fill_(x > 2, 0.0)
    else:
        y[x < 0] = 1.0
    return y + x


def transposed_write(x):
    table = (x[:, None] * torch.arange(2)).t()
    if x.sum() > 0:
        table[0] += 1
        table.t()[2].zero_()
    return table


PROGRAMS = [
    write_in_a_branch,
    argument_changed_in_a_loop,
    argument_changed_until_rebound,
    write_through_a_chosen_name,
    write_reaches_a_chosen_name,
    two_names_for_one_new_tensor,
    aliases_on_the_first_trip_only,
    buffers_swapped_every_trip,
    previous_is_current,
    chosen_view,
    overlapping_chosen_views,
    row_at_a_traced_index,
    swap_of_views,
    list_item_at_a_traced_index,
    history_of_one_tensor,
    number_read_before_a_write,
    number_read_from_a_chosen_name,
    updated_by_a_number_or_a_choice,
    number_on_one_path,
    literal_changed_in_a_loop,
    out_argument_and_methods,
    transposed_write,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_values(program):
    assert_agrees(program, UP, DOWN, SMALL, stage=exported)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [decomposed, compiled, in_onnx])
@pytest.mark.parametrize("program", PROGRAMS)
def test_later_stages(program, stage):
    assert_agrees(program, UP, DOWN, SMALL, stage=stage, gradients=stage is not in_onnx)


def test_a_write_by_an_unconverted_caller():
    choose = stagelift.convert(lambda a, b: a if a.sum() > 0 else b)

    def caller(x):
        a, b = x * 1, x * 2
        choose(a, b).add_(1)
        return a, b

    graph = exported(Function(caller), (torch.tensor(UP),))
    for x in map(torch.tensor, (UP, DOWN)):
        torch.testing.assert_close(graph(x), caller(x))


def test_deep_copies_that_do_not_overlap_or_are_only_read():
    def program(x):
        y = x * 2
        whole, part = copy.deepcopy((x, x[1:]))
        first, second, again = copy.deepcopy([x, y, y])
        if x.sum() > 0:
            first += 1
            second += whole + part.sum()
        return first, again, y

    assert_agrees(program, UP, DOWN, stage=exported)


@pytest.mark.parametrize("other", [lambda x: x[1:], lambda x: x if x.sum() > 0 else x * 2])
def test_a_write_to_deep_copies_that_may_overlap_is_refused(other):
    def program(x):
        first, second = copy.deepcopy([x, other(x)])
        second += 1
        return first

    with pytest.raises(stagelift.StagingError, match=r"test_aliases.py:\d+.*may share memory"):
        exported(stagelift.convert(Function(program)), (torch.tensor(UP),))


def test_reshaping_an_outer_tensor_in_place_is_refused():
    def program(x):
        y = x * 1
        if x.sum() > 0:
            y.unsqueeze_(0)
        return y

    with pytest.raises(stagelift.StagingError, match=r"test_aliases.py:\d+.*reshapes in place"):
        exported(stagelift.convert(Function(program)), (torch.tensor(UP),))


def test_a_numpy_array_that_changes_after_export_took_it_is_refused():
    def program(x):
        mask = np.ones(2, np.float32)
        masked = x * torch.from_numpy(mask)
        mask[0] = 0
        return masked

    with pytest.raises(stagelift.StagingError, match="NumPy array is changed"):
        exported(stagelift.convert(Function(program)), (torch.ones(2),))
