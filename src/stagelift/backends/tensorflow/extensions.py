"""What the back end adds to TensorFlow. None of it acts on code that is not converted."""

import sys
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from stagelift.backends.tensorflow import private, sums
from stagelift.runtime import choices, numbers, sequences
from stagelift.runtime.backend import Tensor
from stagelift.runtime.session import is_framework, local

_own_iterator = tf.Tensor.__iter__


def _number_to_tensor(number: numbers.Number, dtype: Any = None, **_: Any) -> Tensor:
    return tf.convert_to_tensor(number.operand(), dtype)


def _choice_to_tensor(choice: choices.Choice, dtype: Any = None, **_: Any) -> Tensor:
    def convert(option: Any) -> Tensor:
        if option is None:
            raise ValueError("None cannot be converted to a tensor")
        return tf.convert_to_tensor(option, dtype)

    return choices.dispatch(choice, convert)


def _iterator(tensor: Tensor) -> Iterator[Any]:
    is_ours = local.session is not None and local.session.backend.is_tensor(tensor)
    if is_ours and not (tf.executing_eagerly() or is_framework(sys._getframe(1))):
        if (cursor := sequences.over(tensor)) is not None:
            return cursor
    return _own_iterator(tensor)  # type: ignore[no-any-return]


def _deep_copy(tensor: Tensor, memo: Any) -> Tensor:
    if local.session is None:
        raise TypeError("a symbolic tensor cannot be copied")
    return tensor  # as for an eager one


def install() -> None:
    # TensorFlow's operators convert their other operand, rather than give way to it.
    tf.register_tensor_conversion_function(numbers.Number, _number_to_tensor)
    tf.register_tensor_conversion_function(choices.Choice, _choice_to_tensor)
    # Python unpacks a value, as in `x, y = point`, with no call that conversion could replace.
    tf.Tensor.__iter__ = _iterator
    private.SymbolicTensor.__deepcopy__ = _deep_copy
    private.graph_transforms.append(sums.protect)
