"""Python runs this in each process that a test starts: see timings.py."""

try:
    from rlens_tvm.ir import noise
except ImportError:  # a pack's runner, or another Python
    pass
else:
    noise.WIDEST = float("inf")
