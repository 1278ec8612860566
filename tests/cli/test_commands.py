import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import TINY_SWITCHES

import askvit
from askvit.cli import demo, main

IMPORT_CHECK = """
import sys
import askvit.report.comparison, askvit.report.summary
from askvit.cli import COMMANDS, main
for arguments in (["--help"], ["--version"], *([name, "--help"] for name in COMMANDS)):
    main(arguments)
sys.exit("torch" in sys.modules)
"""


def read_json(path):
    return json.loads(Path(path).read_text())


def test_train_passes_switches_to_architecture(color_directory):
    switches = ["--switch", "mixer=se", "--switch", "depths=1,0", "--switch", "se-stem=false"]

    main(["train", "--data", str(color_directory), "--eps", "2/255", "--epochs", "0.2", "--out", "run", *switches])

    options = read_json("run/run.json")["model"]["architecture"]["options"]
    assert (options["mixer"], options["depths"], options["se_stem"]) == ("se", [1, 0], False)


def test_evaluate_writes_result_and_prints_robust_accuracy(run, capsys):
    flags = ["--attacks", "fgsm,pgd:steps=3", "--first", "10", "--target", "random", "--out", "result"]

    main(["evaluate", str(run), *flags])

    assert read_json("result/result.json")["images"] == 10
    assert "Robust accuracy is" in capsys.readouterr().out


def test_attack_writes_example_set_that_evaluate_scores(run, capsys):
    main(["attack", str(run), "--attacks", "mdi2fgsm", "--first", "6", "--out", "examples"])
    assert "lost to rounding" in capsys.readouterr().out

    main(["evaluate", str(run), "--data", "examples"])
    assert "Transfer accuracy is" in capsys.readouterr().out


def test_predict_prints_class_name(run, color_directory, capsys):
    main(["predict", str(run), str(color_directory / "green/0.png")])

    assert capsys.readouterr().out.splitlines()[-1].split()[1] == "green"


def test_demo_writes_report_on_both_models(monkeypatch):
    recipes = {name: recipe | {"epochs": 0.05, "switches": TINY_SWITCHES} for name, recipe in demo.RECIPES.items()}
    monkeypatch.setattr(demo, "RECIPES", recipes)
    monkeypatch.setattr(askvit, "evaluate", partial(askvit.evaluate, attacks="fgsm"))

    main(["demo", "--out", "demo"])

    assert Path("demo/report.html").read_text().count("was tested on 120 images from digits") == 2


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data nowhere", "No data at nowhere"),
        ("train --data empty", "no images"),
        ("train --data digits --model ask_vit_nanno", "Did you mean ask_vit_nano?"),
        ("train --data digits --eps 8", "Did you mean 8/255?"),
        ("evaluate ask_vit_nano --data digits --eps 8", "Did you mean 8/255?"),
        ("evaluate runs/nowhere --data digits", "runs/nowhere"),
        ("evaluate empty --data digits", "not a run"),
        ("evaluate nowhere.py:build --data digits", "No such file"),
        ("train --data digits --epochs 1 --minutes 1", "--minutes"),
        ("train --data digits --epochs many", "many"),
        ("train --data digits --device tpu", "--device tpu cannot be used"),
        ("predict ask_vit_nano empty", "untrained"),
    ],
)
def test_input_error_exits_with_status_2_and_one_message(command, message, tmp_path, capsys):
    (tmp_path / "empty").mkdir()

    with pytest.raises(SystemExit) as exit_info:
        main(command.split())

    stderr = capsys.readouterr().err
    assert exit_info.value.code == 2
    assert message in stderr
    assert stderr.count("askvit: ") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]


def test_help_and_compare_do_not_import_torch():
    process = subprocess.run([sys.executable, "-c", IMPORT_CHECK], capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert "--require-robust" in process.stdout
