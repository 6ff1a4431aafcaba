"""The stand-in changes torch for good, so its tests get processes of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT


@pytest.mark.whole
@pytest.mark.parametrize("part", ["recorded_steps and fp32", "recorded_steps and bf16", "not recorded_steps"])
def test_the_gpus_path_on_the_stand_in(part):
    words = [sys.executable, "-m", "pytest", Path(__file__).with_name("on_stand_in.py"), "-k", part, "--tb=short"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
