"""Real `torchrun` jobs for the tests, on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_torchrun(ranks, *arguments, env=None, cwd=None) -> subprocess.Popen:
    """Start `torchrun ARGUMENTS`. The ranks can import `tests.x`, and have one thread each."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return subprocess.Popen(
        [*launcher, *meeting, f"--nproc-per-node={ranks}", *map(str, arguments)],
        env={**os.environ, **settings, **(env or {})},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def torchrun(ranks, *arguments, env=None, cwd=None, timeout=180) -> subprocess.CompletedProcess:
    """Run a job to its end: `torchrun(2, "-m", "hookline", ...)` or `torchrun(2, script)`."""
    with start_torchrun(ranks, *arguments, env=env, cwd=cwd) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        except BaseException as error:
            # Ranks run in sessions of their own, so only the launcher can end them.
            job.terminate()
            error.add_note("\n".join(job.communicate()))
            raise
    return subprocess.CompletedProcess(job.args, job.returncode, out, err)
