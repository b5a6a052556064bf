"""Everything that only a real GPU can show, in one command that needs no network:

    python -m perf.gpu_check [--out gpu-check.json] [--only WORD]

Each check runs in a process of its own, so that one failure, even a crash, hides no other. The whole run stops
within eight minutes. With `--device cpu` it is a rehearsal: tiny batches, and Triton's interpreter.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path
from typing import Any

SECONDS_IN_ALL = 460
SECONDS_FOR_CORRECTNESS = 200


def run_in_process(names: list[str], device: str, cache: str, deadline: float) -> list[dict[str, Any]]:
    command = [sys.executable, "-m", "perf.gpu_check", "--device", device, "--worker", *names]
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment |= {"TRITON_INTERPRET": "1"} if device == "cpu" else {"OMP_NUM_THREADS": "1"}
    environment["XDG_CACHE_HOME"] = cache
    output, status, detail = b"", "out of time", ""
    if (seconds := deadline - time.monotonic()) > 0:
        try:
            done = subprocess.run(
                command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, timeout=seconds
            )
            output, status, detail = done.stdout, "failed", done.stderr.decode(errors="replace")[-3000:]
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
    results = [json.loads(line) for line in output.splitlines() if line.startswith(b'{"check"')]
    results += [{"check": name, "status": status, "error": detail} for name in names[len(results) :]]
    for result in results:
        print(f"{result['status']:>11}  {result['check']}", result.get("error", ""), flush=True)
    return results


def work(names: list[str], device: str) -> None:
    from perf.gpu_checks import all_checks
    from perf.gpu_setting import Setting

    checks = all_checks()
    if device == "cpu":  # Slow in the interpreter, and every check here compares as much.
        from simulacrum.backends import fused

        fused.check_against_rules = lambda *arguments: None  # type: ignore[assignment]
    for name in names:
        started = time.monotonic()
        try:
            result = {"status": "passed", **(checks[name](Setting.of(device)) or {})}
        except Exception:
            result = {"status": "failed", "error": traceback.format_exc()[-3000:]}
        gc.collect()
        print(json.dumps({"check": name, **result, "seconds": round(time.monotonic() - started, 1)}), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", default="", help="run only the checks whose name contains this")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments.worker, arguments.device)
        return 0

    started = time.monotonic()
    from perf.gpu_checks import all_checks, versions
    from simulacrum.files import write_atomically

    names = [name for name in all_checks(arguments.device == "cpu") if arguments.only in name]
    if not names:
        parser.error(f"no check's name contains {arguments.only!r}")
    try:
        report: dict[str, Any] = {**versions(arguments.device), "checks": []}
    except ValueError as error:
        parser.error(f"{error}; use --device cpu to rehearse")
    alone = [name for name in names if name.startswith(("speed", "size"))]
    together = [name for name in names if name not in alone]
    workers = min(16, os.cpu_count() or 1)
    cache = tempfile.TemporaryDirectory()  # No kernel counts as checked, and no stored tuning applies.
    rehearsal = report["rehearsal"]

    def run(batches: list[list[str]], at_once: int, seconds: float) -> None:
        with ThreadPoolExecutor(at_once) as pool:
            for results in pool.map(
                lambda batch: run_in_process(batch, arguments.device, cache.name, started + seconds),
                filter(None, batches),
            ):
                report["checks"] += results
                write_atomically(arguments.out, json.dumps(report, indent=1).encode())

    if rehearsal:  # Nothing there can poison a process, and starting one costs more than a check.
        run([names[at::workers] for at in range(workers)], workers, SECONDS_IN_ALL)
    else:
        run([[name] for name in together], workers, SECONDS_FOR_CORRECTNESS)
        # Several to a process, since starting one takes seconds that nothing else may overlap.
        run([list(names) for _, names in groupby(alone, lambda name: name.startswith("size"))], 1, SECONDS_IN_ALL)
    passed = sum(result["status"] == "passed" for result in report["checks"])
    print(
        f"{passed} passed, {len(names) - passed} failed\nwrote {arguments.out} after {time.monotonic() - started:.0f} s"
    )
    return int(passed != len(names))


if __name__ == "__main__":
    sys.exit(main())
