"""Runs a TensorFlow program eagerly and as one graph."""

import numpy as np
import tensorflow as tf

import stagelift


def staged(program, *specs, **settings):
    settings.setdefault("autograph", False)
    return tf.function(stagelift.convert(program), input_signature=specs or None, **settings)


def as_arrays(result):
    leaves = tf.nest.flatten(result, expand_composites=True)
    return [np.asarray(leaf) for leaf in leaves]


def assert_same(got, expected):
    got, expected = as_arrays(got), as_arrays(expected)
    assert [a.shape for a in got] == [a.shape for a in expected]
    for ours, theirs in zip(got, expected, strict=True):
        if ours.dtype.kind in "OS":
            np.testing.assert_array_equal(ours, theirs)
        else:
            np.testing.assert_allclose(ours * 1.0, theirs * 1.0, 1e-4, 1e-5)


def _tensor(value):
    plain = isinstance(value, int | float | list | np.ndarray)
    return tf.constant(value) if plain else value


def agrees(*inputs, specs=(), variables=(), **settings):
    """One trace gives eager's results on each input, and leaves `variables` as eager does."""

    def check(program):
        graph = staged(program, *specs, **settings)
        for given in inputs:
            arguments = [_tensor(a) for a in (given if type(given) is tuple else (given,))]
            start = [variable.numpy() for variable in variables]
            expected = as_arrays((program(*arguments), variables))
            for variable, value in zip(variables, start, strict=True):
                variable.assign(value)
            assert_same((graph(*arguments), variables), expected)
        assert graph.experimental_get_tracing_count() == 1
        return graph

    return check


def operations(graph):
    """The type of every operation in a traced function, with those of its loops and branches."""
    function = graph._list_all_concrete_functions()[-1]
    definition = function.graph.as_graph_def()
    nested = (node for inner in definition.library.function for node in inner.node_def)
    return [node.op for node in (*definition.node, *nested)]
