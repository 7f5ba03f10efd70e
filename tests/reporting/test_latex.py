"""Tables and figures in the LNCS and IEEE conference templates."""

import os
import shutil
import subprocess

import pytest

import fedseg
from fedseg.reporting.latex import as_latex, escape_latex
from fedseg.reporting.table import Table
from tests.helpers import FORMAT_1_RUN
from tests.reporting.fixtures import build_report_items, make_case_rows, write_run

NAMES = ["DP-FedAvg \N{GREEK SMALL LETTER SIGMA}=0.001", "[µ ≤ 10⁻³] Łódź & 北京 50%_#", "WWW" * 12]
CLASS_OPTIONS = {"llncs": "", "IEEEtran": "conference"}


def test_special_characters_are_escaped_for_pdflatex():
    assert escape_latex(NAMES[0]) == r"DP-FedAvg $\sigma$=0.001"
    assert escape_latex("Zürich µ² 北") == r"Z\"{u}rich $\mu$\textsuperscript{2} {[}U+5317{]}"


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """Write body.tex: a stored run's figures, and tables with special characters, 23 clients and 13 organs."""
    directory = tmp_path_factory.mktemp("paper")
    clients = [*map(str, range(21)), "University Hospital of the North", "Zürich"]
    dice = [0.5 + index / 100 for index in range(len(clients))]
    missed = [{"missed": dict.fromkeys(clients[-4:], "It did not answer within 3600 seconds.")}] * 2
    for index, name in enumerate(NAMES):
        for seed in (0, 1):
            rows = make_case_rows([value - index / 10 for value in dice], clients=clients, hd95=373.13, split="unseen")
            write_run(directory / f"runs/{index}-{seed}", rows, name=name, seed=seed, rounds=missed)
    write_run(
        directory / "runs/organs", make_case_rows(dice[:2], [f"right adrenal gland {index}" for index in range(13)])
    )
    tables = [item for item in build_report_items(directory / "runs").values() if isinstance(item, Table)]
    fedseg.report(FORMAT_1_RUN, directory)
    text = [as_latex(table, "synthetic data") + rf"Table~\ref{{tab:{table.slug}}}\clearpage" for table in tables]
    for figure in directory.glob("figures/*.pdf"):
        text.append(rf"\begin{{figure}}\includegraphics{{figures/{figure.name}}}\end{{figure}}\clearpage")
    (directory / "body.tex").write_text("\n".join(text), encoding="ascii")
    return directory, [table.slug for table in tables]


@pytest.mark.parametrize("template", CLASS_OPTIONS)
def test_tables_and_figures_compile_and_fit_the_page(template, request):
    is_installed = shutil.which("pdflatex") and not subprocess.call(["kpsewhich", f"{template}.cls", "ptmr7t.tfm"])
    if not is_installed and not os.environ.get("FEDSEG_TEST_LATEX"):
        pytest.skip(f"pdflatex with {template}.cls and the Times font is not installed")
    directory, slugs = request.getfixturevalue("paper")
    preamble = rf"\documentclass[{CLASS_OPTIONS[template]}]{{{template}}}\usepackage{{booktabs,graphicx}}"
    (directory / f"{template}.tex").write_text(preamble + r"\begin{document}\input{body}\end{document}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", template]
    compiled = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    log = (directory / f"{template}.log").read_text(errors="replace").splitlines()
    assert not [
        line for line in log if any(warning in line for warning in ("Overfull", "too large", "Missing character"))
    ]
    labels = (directory / f"{template}.aux").read_text()
    assert all(rf"\newlabel{{tab:{slug}}}" in labels for slug in slugs)
