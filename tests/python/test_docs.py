"""Runs the code blocks of the documentation, and checks its signatures, links and paths."""

import functools
import inspect
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import torchlot
from reference import assert_close, make_classification_dataset, make_trainer
from torchlot.__main__ import main

ROOT = Path(__file__).parents[2]
MANUAL_PAGES = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL_PAGES]
# The build compiles torch_ext/, and ops/test_cpp.py compiles examples/cpp/.
EXCERPT_SOURCES = {
    "cpp": ["torch_ext/**/*.cpp", "examples/cpp/*.cpp"],
    "cmake": ["examples/cpp/CMakeLists.txt"],
}
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
ignore_opacus_warnings = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook"
)


def read_blocks(page, language):
    blocks = CODE_BLOCK.findall(page.read_text())
    return [textwrap.dedent(code) for label, code in blocks if label == language]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def parametrize_pages(language):
    pages = [page for page in PAGES if read_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def describe_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.kind != p.VAR_KEYWORD]


def strip_indentation(code):
    return re.sub(r"^ +", "", code, flags=re.M)


@pytest.fixture(autouse=True)
def _use_temporary_directory_and_one_rank(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    initialize = functools.partial(dist.init_process_group, "gloo", rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", lambda: initialize(store=dist.HashStore()))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@for_each_page
def test_every_code_block_has_a_tested_language(page):
    languages = {language for language, _ in CODE_BLOCK.findall(page.read_text())}
    assert languages <= {"python", "console", "sh", *EXCERPT_SOURCES}
    # Malformed fences and indented blocks would escape the other tests.
    assert not re.search(r"```|~~~|\n\n {4}", read_prose(page))


@ignore_opacus_warnings
@parametrize_pages("python")
def test_python_blocks_run(monkeypatch, page):
    # AOTInductor is slow, and ops/test_cpp.py covers it.
    monkeypatch.setattr("torch._inductor.aoti_compile_and_package", lambda _, package_path: None)
    namespace = {}
    for block in read_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)

    for name in namespace.keys() & {"trainer", "engine"}:
        assert namespace[name].steps_taken == namespace[name].planned_steps
    if page.name == "getting-started.md":
        assert namespace["accuracy"] > 0.7
    if page.name == "opacus.md":
        expected = namespace["opacus_engine"].get_epsilon(1e-5)
        assert namespace["engine"].epsilon() == pytest.approx(expected, abs=0.02)


@parametrize_pages("console")
def test_commands_print_the_documented_output(capsys, page):
    for block in read_blocks(page, "console"):
        command, _, expected = block.replace("\\\n", "").partition("\n")
        prompt, program, *arguments = shlex.split(command)
        assert (prompt, program) == ("$", "torchlot")
        main(arguments)
        assert capsys.readouterr().out == expected


@parametrize_pages("sh")
def test_shell_blocks_only_build_or_install(page):
    for line in "".join(read_blocks(page, "sh")).replace("\\\n", "").splitlines():
        assert re.match(r"(\w+=\S+ )*(make|cmake|pip install) ", line), line


@for_each_page
def test_excerpts_match_compiled_sources(page):
    for language, patterns in EXCERPT_SOURCES.items():
        for block in read_blocks(page, language):
            sources = (path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
            assert any(strip_indentation(block) in strip_indentation(s) for s in sources), block


def test_documented_signatures_match_the_code():
    """A paragraph that starts with `torchlot.NAME(PARAMETERS)` documents a complete signature."""
    prose = "".join(map(read_prose, PAGES))
    signatures = dict(re.findall(r"\n\n`torchlot\.(\w+)(\([^`]+\))`", prose))
    assert signatures.keys() >= {"PrivacyEngine", "DPTrainer", "PoissonSampler", "DataLoader"}
    for name, parameters in signatures.items():
        namespace = {}
        exec(f"def documented{parameters}: pass", namespace)
        expected = describe_parameters(getattr(torchlot, name))
        assert describe_parameters(namespace["documented"]) == expected, name


def test_every_public_name_is_documented():
    words = re.findall(r"\w+", "".join(page.read_text() for page in MANUAL_PAGES))
    assert set(torchlot.__all__) - set(words) == set()


@ignore_opacus_warnings
def test_noiseless_gradient_equals_that_of_opacus():
    import opacus

    dataset, model = make_classification_dataset(), nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    settings = {"optimizer": optimizer, "noise_multiplier": 0, "max_grad_norm": 1.5}
    make_trainer(model, dataset, batch_size=len(dataset), **settings).step()
    actual = [parameter.grad.clone() for parameter in model.parameters()]

    wrapped_model, optimizer, ((inputs, labels),) = opacus.PrivacyEngine().make_private(
        module=model, data_loader=torch.utils.data.DataLoader(dataset, len(dataset)), **settings
    )
    optimizer.zero_grad()
    F.cross_entropy(wrapped_model(inputs), labels).backward()
    optimizer.step()
    assert_close(actual, [parameter.grad.double() for parameter in model.parameters()])


@for_each_page
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read_prose(target).lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@for_each_page
def test_referenced_paths_make_targets_and_tests_exist(page):
    text = page.read_text()
    directories = "benchmarks|cmake|csrc|examples|python|tests|torch_ext"
    paths = re.findall(rf"[` ]((?:{directories})/[\w./]*)[` ]", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []

    makefile = (ROOT / "Makefile").read_text()
    targets = re.findall(r"(?:`|^)make ([a-z-]+)", text, re.M)
    assert [target for target in targets if f"\n{target}:" not in makefile] == []

    sources = "".join(path.read_text() for path in Path(__file__).parent.rglob("test_*.py"))
    names = re.findall(r"`(test_\w+)`", text)
    assert [name for name in names if f"def {name}(" not in sources] == []


def test_readme_lists_every_page():
    links = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert {ROOT / link for link in links} == set(MANUAL_PAGES)
