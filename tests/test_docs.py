"""The manual's examples run. Their placeholders get tiny models and data, and their budgets are cut."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from helpers import CLASS_COLORS, TINY_SWITCHES, Linear
from PIL import Image

import askvit
from askvit.cli import app, main
from askvit.storage.config import read_config

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PARSED_ONLY_PAGES = ("benchmarks.md", "findings.md")  # their commands take hours on real data
SUBSTITUTIONS = {
    r"^torchrun .* -m askvit": "askvit",
    r"\[(.*?)(\|.*?)?\]": r"\1",
    r"train \.\.\.": "train --data DATA",
    r"DIR DIR\.\.\.": "DIR DIR",
    r"\b(MODEL|OTHER|SOURCE|TARGET)\b|timm:\S+": "run",
    r"\b(DATA|CIFAR\w*)\b": "photos/",
    r"\S+_small_plus --weights \S+": "ask_vit_nano --weights run",
    r"(--model \w+_vit)_21": r"\1_nano",
    r" --(epochs|minutes) \S+": "",
    r"^askvit train": "askvit train --epochs 1",
    r"^askvit audit": "askvit audit --minutes 0.02",
    r"^askvit evaluate(?!.*--(limit|first))": "askvit evaluate --first 2",
    r"^askvit certify": "askvit certify --first 2 --samples 64",
    "--limit 1000": "--limit 2",
    "pgd,square": "pgd,square:queries=20",
    "depths=5,16,0": "depths=1,1,0",
    "--scale paper --dry-run": "--scale smoke --dry-run",
}
PYTHON_SUBSTITUTIONS = {
    'minutes=1, out="runs/a"': "epochs=0.1",
    "epochs=1, loss=": "epochs=0.1, loss=",
    '"square"]': '"square:queries=20"]',
}
USER_MODEL_SOURCE = """
from torch import nn
def build():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))
"""


def get_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def get_commands(page):
    """Return the arguments of each askvit command on `page`, but for the demo, which has a test of its own."""
    commands = []
    for line in "".join(get_code_blocks(page, "sh")).splitlines():
        for pattern, replacement in SUBSTITUTIONS.items():
            line = re.sub(pattern, replacement, line)
        if line.startswith("askvit ") and not line.startswith("askvit demo"):
            commands.append(shlex.split(line, comments=True)[1:])
    return commands


def get_page_name(page):
    return page.name


def run_command(arguments):
    """Return the exit status. Training gets a tiny network and an empty output directory."""
    if arguments[0] == "train":
        if "--out" in arguments:
            shutil.rmtree(arguments[arguments.index("--out") + 1], ignore_errors=True)
        if not {"--switch", "--weights", "run"} & set(arguments):
            arguments = arguments + [f"--switch={name}={value}" for name, value in TINY_SWITCHES.items()]
    try:
        main(arguments)
    except SystemExit as exit_request:
        return exit_request.code
    return 0


def run_python_examples(page, model):
    """Return the names that the examples define."""
    names = {"askvit": askvit, "torch": torch, "model": model, "images": model.images, "labels": model.labels}
    for code in get_code_blocks(page, "python"):
        for text, replacement in PYTHON_SUBSTITUTIONS.items():
            code = code.replace(text, replacement)
        exec(code, names)
    return names


@pytest.fixture
def placeholder_files(color_directory, run):
    for name, directory in {
        "photos": color_directory,
        "more": color_directory / "red",
        "run": run,
        "runs/a": run,
    }.items():
        shutil.copytree(directory, name)
    Image.open(color_directory / "red/0.png").save("photo.jpg")
    Path("net.py").write_text(USER_MODEL_SOURCE)
    Path("names.txt").write_text("\n".join(CLASS_COLORS))
    torch.save({"2.weight": torch.eye(3).flip(0), "2.bias": torch.zeros(3)}, "net.pt")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if get_commands(page) and page.name not in PARSED_ONLY_PAGES], ids=get_page_name
)
def test_commands_run(page, placeholder_files):
    for arguments in get_commands(page):
        if "model.onnx" in arguments and not find_spec("onnxruntime"):
            continue
        allowed_statuses = (0, 1) if "--require-robust" in arguments else (0,)  # so few images cannot pass a gate
        assert run_command(arguments) in allowed_statuses, arguments


@pytest.mark.parametrize("page_name", PARSED_ONLY_PAGES)
def test_long_commands_parse(page_name):
    for arguments in get_commands(ROOT / "docs" / page_name):
        assert app.parse_args(arguments)


@pytest.mark.parametrize("page", [page for page in PAGES if get_code_blocks(page, "python")], ids=get_page_name)
def test_python_examples_run(page, placeholder_files):
    run_python_examples(page, Linear(count=30))


def test_documented_custom_attacks_find_exact_robust_set():
    model = Linear(count=30)
    eps = model.get_median_eps("linf")
    names = run_python_examples(ROOT / "docs/attacks.md", model)

    result = askvit.evaluate(model, model.data, eps=eps, attacks=[names["noise"], names["TenSteps"]])

    assert torch.equal(result.robust, model.compute_distances("linf") > eps)
    assert not result.warnings


def test_documented_config_file_is_valid():
    Path("config.toml").write_text(get_code_blocks(ROOT / "docs/training.md", "toml")[0])

    assert read_config(Path("config.toml"))["switches"] == {"mixer": "se"}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=get_page_name)
def test_links_resolve(page):
    for file_name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file_name if file_name else page
        assert target.exists(), file_name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_cited_source_files_exist(page):
    for path in re.findall(r"`((?:\w+/)+\w+\.py)\b", page.read_text(encoding="utf-8")):
        assert (ROOT / path).exists() or (ROOT / "src/askvit" / path).exists(), path
