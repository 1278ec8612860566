import re
import runpy
from pathlib import Path

EXAMPLES_DIRECTORY = Path(__file__).parent.parent / "examples"


def run_example(name):
    return runpy.run_path(str(EXAMPLES_DIRECTORY / f"{name}.py"), run_name="__main__")


def test_hardening_example_gains_robust_accuracy(capsys):
    run_example("harden_and_compare")

    plain_accuracy, hardened_accuracy = re.findall(r"% \| ([\d.]+)% \|", capsys.readouterr().out)
    assert float(hardened_accuracy) > float(plain_accuracy)


def test_gate_example_passes():
    assert run_example("gate_own_model")["result"].reliable


def test_quantizer_example_shows_gap_between_pgd_and_verdict(capsys):
    run_example("quantized_input")

    pgd_accuracy, verdict_accuracy = re.findall(r"(\d+)% robust", capsys.readouterr().out)
    assert int(pgd_accuracy) > int(verdict_accuracy) + 30


def test_bundled_model_example_changes_prediction_only_at_large_eps(capsys):
    run_example("attack_bundled_model")

    class_pairs = re.findall(r"(\w+) -> (\w+)", capsys.readouterr().out)
    assert [clean == attacked for clean, attacked in class_pairs] == [True, False]
