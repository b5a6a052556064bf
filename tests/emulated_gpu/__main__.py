"""Runs a Python program on the emulated GPU:

python -m tests.emulated_gpu [--sm 75] (-m MODULE | -c CODE | SCRIPT) [ARGUMENT ...]
"""

import runpy
import sys

from . import emulating, machine


def run(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def main(arguments: list[str]) -> str | int | None:
    if arguments[:1] == ["--sm"]:
        machine.capabilities[0] = int(arguments[1])
        arguments = arguments[2:]
    if not arguments:
        return __doc__
    with emulating():
        try:
            run(arguments)
        except SystemExit as ended:  # Caught here, so that a fault still fails a program that exits with 0.
            return ended.code
        finally:
            print(f"the emulated GPU ran {machine.launches:,} kernels and {machine.replays:,} graphs", file=sys.stderr)
    return 0


sys.exit(main(sys.argv[1:]))
