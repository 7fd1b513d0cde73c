"""`python -m tests.fuzz --programs 1000 --target jax`. It exits with 1 if it finds a fault."""

import argparse
import gc
import os
import sys
from collections import Counter

# Compiling is most of the cost, and what is tested is the graph, not the compiler.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1",
)
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")

from tests.fuzz import campaign, compare, reducer
from tests.targets import all_targets


def main():
    targets = {target.name: target for target in all_targets()}
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--target", choices=targets, default="jax")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    target, verdicts, signatures = targets[options.target], Counter(), set()

    def report(source, gradient, verdict):
        verdicts[verdict.kind] += 1
        if verdict.is_fault and verdict.signature not in signatures:
            signatures.add(verdict.signature)
            small = reducer.reduce(
                source, lambda s: compare.check(target, s, gradient).signature == verdict.signature
            )
            detail = compare.check(target, small, gradient).detail
            print(f"{verdict.kind}: {detail}\n{small}", flush=True)
        if verdicts.total() % 100 == 0:
            print(dict(verdicts), file=sys.stderr)

    gc.freeze()  # The frameworks' own objects would be scanned again and again.
    campaign.fuzz(target, options.programs, options.seed, report)
    print(f"{verdicts.total()} programs on {target.name}: {dict(verdicts)}")
    return bool(signatures)


sys.exit(main())
