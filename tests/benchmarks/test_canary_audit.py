import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

AUDIT_SCRIPT = Path(__file__).parents[2] / "benchmarks" / "privacy" / "canary_audit.py"


def test_the_bounds_match_a_closed_form():
    compute_lower_bounds = runpy.run_path(str(AUDIT_SCRIPT))["compute_lower_bounds"]
    limit = 1 - 0.025 ** (1 / 100)  # Clopper-Pearson, for no errors in 100 trials
    assert compute_lower_bounds(0, 0, 100).any_mechanism == pytest.approx(
        math.log((1 - limit) / limit), rel=1e-3
    )
    assert compute_lower_bounds(50, 50, 100).gaussian == 0


@pytest.mark.parametrize(
    ("options", "sound_count", "fault_count"),
    [
        (["--trials", "25", "--canary", "images", "zero"], 2, 3),
        (["--trials", "1", "--directions", "256", "--secure-aggregation"], 1, 2),
    ],
    ids=["full noise", "shared noise"],
)
def test_a_short_audit_passes_the_released_code_and_detects_every_fault(options, sound_count, fault_count):
    process = subprocess.run(
        [sys.executable, AUDIT_SCRIPT, "--epsilon", "8", *options], capture_output=True, text=True
    )
    verdicts = [row.split("|")[-2].strip() for row in process.stdout.splitlines()[2:]]
    assert verdicts == sound_count * ["within the claim"] + fault_count * ["caught"], (
        process.stdout + process.stderr
    )
