"""However a run ends, its finished trials stay and nothing else does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from accuracy import assert_computes
from support import TUNE, json_lines, run_tune, stored, wait_until

import rlens_tvm

SPEC = "matmul:M=96,N=96,K=96"


class Watched:
    """A process with a temporary folder of its own, by which its descendants are known."""

    def __init__(self, folder, command):
        self.temporary, self.db = folder / "tmp", folder / "rlens-out/trials.db"
        self.temporary.mkdir()
        environment = os.environ | {"TMPDIR": str(self.temporary)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, cwd=folder, env=environment, **pipes)

    def descendants(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TMPDIR", "").startswith(str(self.temporary)):
                    found.append(process)
        return found

    def stop_after(self, trials, how):
        wait_until(lambda: len(stored(self.db)) >= trials)
        helpers = self.descendants()
        assert len(helpers) >= 5
        listening = []
        for helper in helpers:
            with suppress(psutil.Error):
                listening += [c.laddr.ip for c in helper.net_connections() if c.status == "LISTEN"]
        assert set(listening) == {"127.0.0.1"}
        self.process.send_signal(how)

    def finish(self):
        output, errors = self.process.communicate(timeout=200)
        assert "Traceback" not in errors
        wait_until(lambda: not self.descendants())
        return output


@pytest.mark.long
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_the_best_so_far_and_leaves_nothing(tmp_path, how):
    tuner = Watched(tmp_path, [*TUNE, SPEC, "--budget", "200", "--json"])
    tuner.stop_after(3, how)
    row = json.loads(tuner.finish())
    assert (tuner.process.returncode, row["status"]) == (130, "interrupted")
    assert list(tuner.temporary.iterdir()) == []
    assert row["speedup"]["schedule"] is None  # it was not measured again
    assert_computes(SPEC, rlens_tvm.load(row["artifact"]))


@pytest.mark.long
def test_after_kill_9_the_helpers_exit_and_the_run_resumes(tmp_path):
    arguments = [SPEC, "--policy", "random", "--json", "--trials"]
    tuner = Watched(tmp_path, [*TUNE, *arguments, "100000"])
    tuner.stop_after(7, signal.SIGKILL)
    tuner.finish()
    before = stored(tuner.db)
    assert len(before) >= 7
    (row,) = json_lines(run_tune(tmp_path, *arguments, len(before) + 3))
    after = stored(tuner.db)
    assert row["trials"] == len(after) == len(before) + 3
    assert after[: len(before)] == before


@pytest.mark.long
def test_a_compile_that_times_out_leaves_nothing_and_is_tried_again(tmp_path):
    arguments = [SPEC, "--trials", "2", "--policy", "stock", "--json"]
    tuner = Watched(tmp_path, [*TUNE, *arguments, "--timeout", "0.0001"])
    row = json.loads(tuner.finish())
    assert (tuner.process.returncode, row["status"], row["measured"]) == (3, "failed", False)
    assert "--timeout" in row["error"]
    assert list(tuner.temporary.iterdir()) == []
    assert json_lines(run_tune(tmp_path, *arguments))[0]["status"] == "ok"


@pytest.mark.long
def test_inside_an_asyncio_loop_with_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import asyncio, rlens_tvm

async def main():
    first = rlens_tvm.autotune({SPEC!r}, budget=200)
    second = rlens_tvm.autotune({SPEC!r}, trials=first.trials + 2)
    print(first.status, first.artifact is not None, second.status, second.trials - first.trials)

asyncio.run(main())
""")
    script = Watched(tmp_path, [sys.executable, "script.py"])
    script.stop_after(3, signal.SIGINT)
    assert script.finish().split() == ["interrupted", "True", "ok", "2"]
