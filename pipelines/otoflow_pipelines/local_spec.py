"""Adapts a pipeline's specification for `kfp.local.SubprocessRunner`."""

import copy
import re
from pathlib import Path
from typing import Any

KILLED_PATTERN = re.compile(r"\[otoflow\] (?P<component>\w+) killed by signal (?P<signal>\d+)$")

# The runner reports only success or failure, so the shell logs a fatal signal. "$0" is the interpreter.
_TASK_SCRIPT = """\
_KFP_RUNTIME=true "$0" -P -m otoflow_pipelines.task_process kfp.dsl.executor_main "$0" "$@" \\
    --function_to_execute {component} < /dev/null
status=$?
if [ $status -gt 128 ]; then echo "[otoflow] {component} killed by signal $((status - 128))"; fi
exit $status
"""


def create_local_pipeline(pipeline: Any, lock_file: Path) -> Any:
    """Return a copy of `pipeline` without retries, whose tasks run only while `lock_file` is locked.

    A local task is never preempted, so a retry would only delay the error.
    """
    pipeline = copy.deepcopy(pipeline)
    spec = pipeline.pipeline_spec
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            task.ClearField("retry_policy")
    for executor in spec.deployment_spec["executors"].values():
        _replace_command(executor["container"], lock_file)
    return pipeline


def _replace_command(container: Any, lock_file: Path) -> None:
    """Start the task through `task_process`. KFP's own command fails if the interpreter's path has spaces."""
    source = list(container["command"])[-1]
    arguments = list(container["args"])
    option_index = arguments.index("--function_to_execute")
    script = _TASK_SCRIPT.format(component=arguments[option_index + 1])
    del arguments[option_index : option_index + 2]
    # The runner replaces "python3" with `sys.executable`.
    container["command"] = ["sh", "-c", script, "python3", str(lock_file), source]
    container["args"] = arguments
