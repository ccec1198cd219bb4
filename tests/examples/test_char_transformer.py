import runpy
from pathlib import Path

import numpy as np
import pytest

import gradx

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "char_transformer.py"))
TEXT = "Zoë’s café opens at nine. 東京 🙂\n" * 60


@pytest.mark.thorough
def test_it_learns_a_user_s_file(tmp_path, capsys):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    sizes = "--optimizers adamw --rates 2 --steps 20 --final-steps 150 --layers 1 --heads 1"
    assert EXAMPLE["main"]([str(tmp_path / "text"), *sizes.split()]) < 0.3
    assert "café opens at nine. 東京 🙂" in capsys.readouterr().out


def test_the_default_text_and_every_optimizer_are_ready():
    alphabet, train, validation = EXAMPLE["windows"](EXAMPLE["read_text"]())
    assert len(train) > 5000 and 100 < len(validation) <= 512 and np.max(train) < len(alphabet)
    assert all(isinstance(make(0.1), gradx.Stage) for make in EXAMPLE["OPTIMIZERS"].values())


@pytest.mark.parametrize(
    "saved",
    [TEXT.replace("\n", "\r\n"), TEXT.replace("\n", "\r"), "\ufeff" + TEXT, TEXT.replace("é", "e\u0301")],
    ids=["crlf", "cr", "bom", "split accents"],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "text").write_bytes(saved.encode())
    assert EXAMPLE["read_text"](tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "has 0 characters"),
        ("café".encode("cp1252") * 300, "Save it as UTF-8"),
        (TEXT.encode("utf-16"), "Save it as UTF-8"),
        (("plain" * 300).encode("utf-16-le"), "UTF-16"),
    ],
    ids=["missing", "empty", "cp1252", "utf-16", "utf-16 without a mark"],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit):
        EXAMPLE["main"]([str(tmp_path / "text")])
    assert message in capsys.readouterr().err
