"""python -m rlens_tvm.compile"""

import inspect

import typer

from rlens_tvm.cli.command import print_json


def compile(context: typer.Context) -> int:
    """Compile C, C++ or LLVM IR with learned register hints, in place of `clang -c` or `llc`.

    Usage: compile SOURCE [-o OUT.o] [OPTIONS] [clang's or llc's flags]

      --target T     llvm (this machine's CPU), a profile, a TVM target or a triple
      --policy NAME  learned, stock, or a file from `train`
      --json         print one JSON object for each source

    It optimises at -O3 unless told otherwise, and writes position-independent code.
    """
    if {"-h", "--help"} & set(context.args):
        print(inspect.getdoc(compile))
        return 0
    from rlens_tvm.cc.command_line import read_command_line
    from rlens_tvm.cc.compile_command import compile_each

    line = read_command_line(context.args)
    for row in compile_each(line):
        if line.json:
            print_json(row)
    return 0
