"""The examples run as their headers say."""

import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.mark.slow
def test_a_users_quantizer_trains_saves_loads_and_compresses(tmp_path):
    script = EXAMPLES / "own_quantizer.py"
    output = subprocess.check_output([sys.executable, script, tmp_path, "3"], text=True)
    seconds, size = re.search(r"([\d.]+) s of audio took ([\d,]+) bytes", output).groups()
    # 3.2 kbps is 400 bytes a second, and the header takes about 200.
    assert 0 < int(size.replace(",", "")) - 400 * float(seconds) < 300
    assert len(script.read_text().splitlines()) < 80
