"""The manual's examples and the notebooks run. Interactive examples print what the pages show."""

import doctest
import inspect
import re
import shlex
import shutil

import nbformat
import pandas as pd
import pytest
from click.testing import CliRunner
from nbclient import NotebookClient

import fastmc as mc
from fastmc.cli import main
from tests.common import ROOT, mark_long, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def parametrize_pages(language):
    pages = [page for page in PAGES if find_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _change_to_scratch_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@parametrize_pages("pycon")
def test_interactive_examples_print_what_the_page_shows(page):
    text = "\n".join(find_code_blocks(page, "pycon"))
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, None, 0)
    assert doctest.DocTestRunner().run(test) == (0, text.count(">>> "))


PUBLIC = {name: getattr(mc, name) for name in mc.__all__ if name not in ("exact", "plots")}
PUBLIC |= {f"exact.{name}": getattr(mc.exact, name) for name in mc.exact.__all__}
PUBLIC |= {
    f"MDP.{name}": getattr(mc.MDP, name)
    for name in ("from_step", "from_arrays", "from_gymnasium", "from_episodes", "limited", "to_csv")
}
PUBLIC |= {
    "Episodes.from_arrays": mc.Episodes.from_arrays,
    "Casino.hand_values": mc.Casino.hand_values,
    "Blackjack.stick_on": mc.Blackjack.stick_on,
    "Simulator.with_parameters": mc.Simulator.with_parameters,
    "Simulator.from_gymnasium": mc.Simulator.from_gymnasium,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings_describe_each_argument_and_their_examples_run(name):
    text = inspect.getdoc(member := PUBLIC[name])
    if inspect.isroutine(member):
        heads = re.findall(
            r"^\S.*", text.partition("Parameters\n")[2].partition("\nReturns\n")[0], re.M
        )
        described = {word for head in heads for word in re.findall(r"\w+", head.partition(":")[0])}
        assert described == set(inspect.signature(member).parameters) - {"self"}
        assert "\nReturns\n" in text
        assert ">>> " in text
        assert len(str(inspect.signature(member))) < 320
    else:
        assert "Attributes\n" in text or "Examples\n" in text
    test = doctest.DocTestParser().get_doctest(text, {"mc": mc, "pd": pd}, name, None, 0)
    assert doctest.DocTestRunner().run(test) == (0, text.count(">>> "))


ESTIMATE_PATTERN = r"(-?[\d.]+) ± ([\d.]+)"
FIX_DEFAULT_SEED = (
    "import fastmc.core.checks as checks; "
    "checks.resolve_seed = lambda value, check=checks.resolve_seed: check(value or 0)\n"
)


def assert_line_matches_comment(line, comment):
    """A `comment` ends in "value ± stderr", in "digits...", or in text that `line` contains."""
    if match := re.search(ESTIMATE_PATTERN, comment):
        value, stderr = map(float, re.search(ESTIMATE_PATTERN, line).groups())
        expected_value, expected_stderr = map(float, match.groups())
        rounding = 0.5 * 10.0 ** -len(match[1].partition(".")[2])
        assert abs(value - expected_value) <= 4 * stderr + rounding
        assert abs(stderr - expected_stderr) <= rounding
    else:
        assert comment.rpartition(": ")[2].removesuffix("...") in line


@parametrize_pages("python")
@pytest.mark.slow
def test_scripts_print_what_their_comments_say(page, tmp_path):
    for code in find_code_blocks(page, "python"):
        (script := tmp_path / "script.py").write_text(FIX_DEFAULT_SEED + code, "utf-8")
        lines = run_python(script, MPLBACKEND="agg", PYTHONUTF8=1).stdout.splitlines()
        comments = re.findall(r"^ *print\(.*\)  # (.*)", code, re.M)
        if page.name == "running.md":  # A table of 3 configurations and 4 runs, with its header.
            assert (lines[0].split(), len(lines)) == (["epsilon", "run", "seed"], 13)
            continue
        for line, comment in zip(lines, comments, strict=True):
            assert_line_matches_comment(line, comment)


@pytest.mark.parametrize(
    ("right_line", "wrong_line", "comment"),
    [
        ("<Estimate: 35.198 ± 0.011>", "<Estimate: 35.268 ± 0.011>", "Value: about 35.21 ± 0.01"),
        ("<Estimate: 35.198 ± 0.011>", "<Estimate: 35.21 ± 0.11>", "Value: about 35.21 ± 0.01"),
        ("-0.0792936", "-0.0793936", "-0.07929..."),
        ("[0 0 1]", "[0 1 1]", "Learn one: [0 0 1]"),
    ],
)
def test_comment_check_detects_a_wrong_value(right_line, wrong_line, comment):
    assert_line_matches_comment(right_line, comment)
    with pytest.raises(AssertionError):
        assert_line_matches_comment(wrong_line, comment)


@pytest.mark.parametrize(
    "command", "".join(find_code_blocks(ROOT / "docs" / "cli.md", "sh")).splitlines()
)
@pytest.mark.slow
def test_commands_succeed(command):
    result = CliRunner().invoke(main, shlex.split(command)[1:])
    assert (result.exit_code, bool(result.stdout)) == (0, True), result.output


def test_reference_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert set(re.findall(r":: fastmc\.(\w+)", page)) == set(mc.__all__)


def test_ci_runs_the_readme_test_command():
    assert find_code_blocks(PAGES[0], "sh")[1].strip() in (ROOT / ".ci" / "run").read_text("utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / name
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    "path",
    [path if path.stem == "reference-value" else mark_long(path) for path in NOTEBOOKS],
    ids=lambda path: path.stem,
)
@pytest.mark.slow
def test_notebooks_run_and_draw_their_figures(path, tmp_path):
    def count_figures(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(path, 4)
    figure_count = count_figures(notebook)
    assert (
        count_figures(NotebookClient(notebook, timeout=300).execute(cwd=tmp_path))
        == figure_count
        > 0
    )
    assert path.stat().st_size < 500_000
