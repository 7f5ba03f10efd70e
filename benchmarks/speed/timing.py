"""Timing helpers for fedseg's and the peers' scripts. They import neither fedseg nor a peer."""

import json
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

RESULT_PREFIX = "result: "


def time_calls[T](
    function: Callable[[T], object], items: Iterable[T], clock: Callable[[], float] = time.perf_counter
) -> list[float]:
    seconds = []
    for item in items:
        start_time = clock()
        function(item)
        seconds.append(clock() - start_time)
    return seconds


def run_function_from_argv(functions: dict[str, Any]) -> None:
    """Call the function that `script.py FUNCTION WORKSPACE [JSON_ARGUMENT...]` names, and print its result."""
    name, workspace, *arguments = sys.argv[1:]
    print(RESULT_PREFIX + json.dumps(functions[name](Path(workspace), *map(json.loads, arguments))))
