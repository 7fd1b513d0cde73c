import time

import torch

GAIN, SHIFT, FLOOR, CEILING, POWER = 2.0, 0.5, -1.0, 4.0, 2


def scaled(x):
    return x * GAIN + SHIFT


def bounded(x):
    return x.clamp(FLOOR, CEILING)


def raised(x):
    return x**POWER


def small(x):
    return raised(bounded(scaled(x)))


def collatz(n):
    peak = n
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        peak = torch.maximum(peak, n)
    return peak


def conjugate_gradients(A, b, tolerance=1e-20):
    x, r, p, size = torch.zeros_like(b), b, b, b @ b
    while size > tolerance:
        step = A @ p
        alpha = size / (p @ step)
        x, r = x + alpha * p, r - alpha * step
        new_size = r @ r
        p, size = r + new_size / size * p, new_size
    return x


def arguments_of(program):
    if program != "conjugate_gradients":
        return (torch.tensor(63_728_127) if program == "collatz" else torch.ones(8),)
    torch.manual_seed(0)
    M = torch.randn(64, 64, dtype=torch.float64)
    return M @ M.T + torch.eye(64), torch.randn(64, dtype=torch.float64)


def first_result(program, whose):
    """Seconds from having the inputs to having the result, with either side's imports."""
    function, arguments = globals()[program], arguments_of(program)
    start = time.perf_counter()
    if whose == "ours":
        import stagelift

        stagelift.jit(function)(*arguments)
    else:
        torch.compile(function)(*arguments)
    return time.perf_counter() - start
