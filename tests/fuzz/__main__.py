"""`python -m tests.fuzz --programs 1000 --target jax`. It exits with 1 if it finds a fault.

The target `types` checks inferred types against eager runs, and stages nothing.
"""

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

from tests.fuzz import campaign, compare, inference, reducer
from tests.targets import all_targets


def main():
    targets = {target.name: target for target in all_targets()}
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--target", choices=[*targets, "types"], default="jax")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradient-every", type=int, default=8)
    options = parser.parse_args()
    target, verdicts, signatures = targets.get(options.target), Counter(), set()

    def check(source, gradient):
        return compare.check(target, source, gradient) if target else inference.check(source)

    def report(source, gradient, verdict):
        verdicts[verdict.kind] += 1
        if verdict.kind == "hang":  # Each try at making it smaller would take as long.
            signatures.add(verdict.signature)
            print(f"hang: {verdict.detail}\n{source}", flush=True)
        elif verdict.is_fault and verdict.signature not in signatures:
            signatures.add(verdict.signature)
            small = reducer.reduce(
                source, lambda s: check(s, gradient).signature == verdict.signature
            )
            detail = check(small, gradient).detail
            print(f"{verdict.kind}: {detail}\n{small}", flush=True)
        if verdicts.total() % 100 == 0:
            print(dict(verdicts), file=sys.stderr)

    gc.freeze()  # The frameworks' own objects would be scanned again and again.
    if target:
        campaign.fuzz(target, options.programs, options.seed, report, options.gradient_every)
    else:
        campaign.for_each_program(
            lambda source: report(source, False, inference.check(source)),
            options.programs,
            options.seed,
        )
    print(f"{verdicts.total()} programs on {options.target}: {dict(verdicts)}")
    return bool(signatures)


sys.exit(main())
