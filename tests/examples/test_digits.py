import runpy
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_main_job_learns_the_digits_and_saves_its_plot(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLES / "digits.py"))
    plot = tmp_path / "out" / "digits.png"
    accuracy = example["main"](
        ["--optimizers", "adam", "--rates", "3", "--steps", "200", "--plot", str(plot)]
    )
    assert accuracy > 0.95
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "Best on the validation split: adam" in capsys.readouterr().out
    assert all(make(learning_rate=low) for make, low, _ in example["OPTIMIZERS"].values())


def test_the_hand_composed_example_reaches_the_minimum():
    example = runpy.run_path(str(EXAMPLES / "by_hand.py"))
    assert min(map(example["loss"], example["params"])) < 1e-3
