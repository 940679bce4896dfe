"""Measuring in a new process. It imports little, so that a child can use it too."""

import json
import os
import subprocess
import sys
from pathlib import Path


def resident(field):
    """Bytes of this process: "VmRSS" now, or "VmHWM" at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return int(next(line for line in lines if line.startswith(field)).split()[1]) * 1024


def in_new_process(module, *arguments, **environment):
    """What the module prints on its last line, as JSON."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"} | environment
    return json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
