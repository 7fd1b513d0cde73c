"""Static types: which values are Python, which are tensors, and which become staged.

    inference = infer(function, *example_arguments)
    inference.type_of("x.shape[0]", line)  # or `type_at(node)`; gives a `Type`
    inference.type_of("x > 0", line).verdict  # "python", "staged" or "unknown"

An abstract interpreter, which solves each function on the shared dataflow solver once for
each combination of argument types. It runs none of the code that it reads.
"""

from stagelift.analysis.types.inference import Analysis, Inference, infer, infer_source
from stagelift.analysis.types.lattice import Type, Verdict

__all__ = ["Analysis", "Inference", "Type", "Verdict", "infer", "infer_source"]
