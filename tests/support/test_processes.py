import os

import pytest

from fedseg.support.processes import run_subprocess
from tests.helpers import wait_until


def test_child_gets_its_grace_period_after_a_keyboard_interrupt(tmp_path):
    log_path = tmp_path / "log"
    script = "trap 'sleep 0.6; echo saved; exit' TERM; echo ready; while true; do sleep 0.05; done"
    with (  # noqa: PT012
        pytest.raises(KeyboardInterrupt),
        run_subprocess(["sh", "-c", script], os.environ, log_path, grace_seconds=30) as child,
    ):
        wait_until(log_path.read_text, seconds=30)
        raise KeyboardInterrupt
    assert (child.exit_status, child.read_last_log_line()) == (0, "saved")
