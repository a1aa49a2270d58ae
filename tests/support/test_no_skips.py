import os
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


PRIVILEGED_TESTS = """
import pytest

@pytest.fixture
def daemon(root): pass

def test_uses_root_through_a_fixture(daemon): pass

@pytest.mark.privileged
def test_is_marked(): pass

def test_ordinary(): pass
"""


def run_pytest(directory, tests, *flags):
    (directory / "conftest.py").write_text((ROOT / "tests/conftest.py").read_text())
    (directory / "test_some.py").write_text(tests)
    command = [sys.executable, "-m", "pytest", "-o", f"pythonpath={ROOT}/tests/kit", *flags]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def test_privileged_tests_run_only_when_asked_for_and_only_as_root(tmp_path):
    assert "1 passed, 2 skipped" in run_pytest(tmp_path, PRIVILEGED_TESTS, "--no-skips").stdout
    asked = run_pytest(tmp_path, PRIVILEGED_TESTS, "--privileged", "-m", "privileged").stdout
    assert f"2 {'skipped' if os.geteuid() else 'passed'}, 1 deselected" in asked


def test_ci_fails_every_other_skip_but_the_gpus(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest; pytest.importorskip('absent')")
    done = run_pytest(tmp_path, TESTS, "--no-skips", "--continue-on-collection-errors")
    assert done.returncode == 1
    assert "2 failed, 1 skipped" in done.stdout and "1 error" in done.stdout, done.stdout
    assert "no tmux" in done.stdout
