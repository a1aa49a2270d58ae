import subprocess
import sys

from helpers import ROOT

TESTS = """
import pytest

def test_skips(): pytest.skip("no tmux")

@pytest.mark.xfail
def test_is_expected_to_fail(): assert False

@pytest.mark.gpu
def test_needs_a_gpu(): pytest.skip("no GPU")
"""


def test_ci_fails_every_skip_but_the_gpus(tmp_path):
    (tmp_path / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    flags = ["--no-skips", "--continue-on-collection-errors", "-o", f"pythonpath={ROOT}/tests/kit"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "2 failed, 1 skipped" in done.stdout and "1 error" in done.stdout, done.stdout
    assert "no tmux" in done.stdout
