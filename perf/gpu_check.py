"""Everything that only a real GPU can show, in one command that needs no network:

    python -m perf.gpu_check [--out gpu-check.json] [--only WORD]

It runs the GPU tests at full size on all cores, and then the timings with the GPU to themselves. One failure, even a
crash, hides no other, and the whole run stops within eight minutes.
"""

import argparse
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from simulacrum.support.devices import resolve_device
from simulacrum.support.files import write_atomically
from simulacrum.tools import timing

from .gpu_speeds import all_timings

Result = dict[str, Any]  # "check", "status", "seconds", and then an "error" or the figures.

ROOT = Path(__file__).parents[1]
SECONDS_IN_ALL = 460
SECONDS_FOR_TESTS = 260
_MAX_WORKERS = 16
_SECONDS_TO_STOP = 20
_STATUS_OF_TAG = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def run_tests(selection: Sequence[str], seconds: float) -> list[Result]:
    """`selection` is arguments for pytest."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "tests.xml")
        workers = str(min(_MAX_WORKERS, os.cpu_count() or 1))
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", workers, f"--junitxml={report}"]
        with subprocess.Popen([*command, *selection], cwd=ROOT) as process:
            _end_within(process, seconds)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        results = [_test_result(case) for case in cases if case.get("name")]
    # Pytest exits with 1 if tests failed, and with 5 if none was selected.
    if process.returncode not in (0, 1, 5):
        results.append({"check": "the other tests", "status": "failed", "error": "out of time, or pytest broke down"})
    return results


def _end_within(process: subprocess.Popen[bytes], seconds: float) -> None:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # Pytest then still writes its report.
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()


def _test_result(case: ElementTree.Element) -> Result:
    result = {"check": f"{case.get('classname')}: {case.get('name')}", "status": "passed"}
    for outcome in case:
        if outcome.tag in _STATUS_OF_TAG:
            result |= {"status": _STATUS_OF_TAG[outcome.tag], "error": (outcome.text or "")[-3000:]}
    return result | {"seconds": float(case.get("time", 0))}


def run_timings(names: list[str], deadline: float) -> list[Result]:
    """In one process, since starting one takes seconds. After a failure a new one goes on with the rest."""
    results: list[Result] = []
    with tempfile.TemporaryDirectory() as cache:  # So that no stored tuning applies.
        environment = os.environ | {"XDG_CACHE_HOME": cache, "OMP_NUM_THREADS": "1"}
        while (left := names[len(results) :]) and (seconds := deadline - time.monotonic()) > 0:
            command = [sys.executable, "-m", "perf.gpu_check", "--worker", *left]
            try:
                done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, timeout=seconds)
            except subprocess.TimeoutExpired as expired:
                results += _printed_results(expired.stdout or b"")
                break
            printed = _printed_results(done.stdout)
            results += printed
            if len(printed) < len(left) and not any(result["status"] == "failed" for result in printed):
                error = done.stderr.decode(errors="replace")[-3000:]
                results.append({"check": f"speed: {left[len(printed)]}", "status": "failed", "error": error})
    return results + [{"check": f"speed: {name}", "status": "out of time"} for name in names[len(results) :]]


def _printed_results(output: bytes) -> list[Result]:
    return [json.loads(line) for line in output.splitlines() if line.startswith(b'{"check"')]


def work(names: list[str]) -> None:
    """It stops at the first failure, which may have left the GPU's context unusable."""
    for name in names:
        started = time.monotonic()
        try:
            result = {"status": "passed", **all_timings()[name]()}
        except Exception:
            result = {"status": "failed", "error": traceback.format_exc()[-3000:]}
        seconds = round(time.monotonic() - started, 1)
        print(json.dumps({"check": f"speed: {name}", **result, "seconds": seconds}), flush=True)
        if result["status"] == "failed":
            return
        gc.collect()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", default="", help="run only the checks whose name has this word, such as speed")
    parser.add_argument("--worker", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments.worker)
        return 0
    try:
        hardware = timing.hardware(resolve_device("cuda"))
    except ValueError as error:
        parser.error(f"{error}. With no GPU, `pytest -m gpu` runs the same tests on the emulated one")

    deadline = time.monotonic() + SECONDS_IN_ALL
    checks: list[Result] = []
    report = {"hardware": hardware, **{name: version(name) for name in ("torch", "triton")}, "checks": checks}
    if arguments.only != "speed":
        checks += run_tests(["-m", "gpu or real_gpu", "-k", arguments.only, "tests"], SECONDS_FOR_TESTS)
        write_atomically(arguments.out, json.dumps(report, indent=1).encode())
    checks += run_timings([name for name in all_timings() if arguments.only in f"speed: {name}"], deadline)
    write_atomically(arguments.out, json.dumps(report, indent=1).encode())

    failures = [check for check in checks if check["status"] not in ("passed", "skipped")]
    for check in failures:
        print(f"{check['status']}: {check['check']}\n{check.get('error', '')[-500:]}")
    passed = sum(check["status"] == "passed" for check in checks)
    print(f"{passed} passed, {len(failures)} failed\nwrote {arguments.out}")
    return int(bool(failures) or not passed)


if __name__ == "__main__":
    sys.exit(main())
