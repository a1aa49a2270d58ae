"""What a process is called where there is little room."""

import pytest

from ckpttui.support.command_line import short_name


@pytest.mark.parametrize(
    ("title", "command", "width", "name"),
    [
        ("notebook exp1.ipynb", "python -m ipykernel_launcher", 20, "exp1.ipynb"),
        ("model meta/llama-8b", "VLLM::EngineCore", 20, "llama-8b"),
        ("job 8812", "python train.py", 20, "job 8812"),
        (None, "/opt/env/bin/python3 -u /home/ml/train.py --lr 3e-4", 20, "train.py"),
        (None, "stand-in serve.py llm-a", 16, "serve.py llm-a"),
        (None, "stand-in serve.py llm-a", 8, "llm-a"),
        (None, "a-very-long-program", 8, "a-very-…"),
        (None, "evil\x1b[2J", 20, "evil\ufffd[2J"),
        (None, "", 8, ""),
    ],
)
def test_a_name_loses_whole_words_first(title, command, width, name):
    assert short_name(title, command, width) == name
