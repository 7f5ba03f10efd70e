import inspect
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

from flwr.cli.build import build_fab_from_disk

import fedseg
from fedseg.reporting.score_sheet import ScoreSheet
from fedseg.reporting.table import Table
from fedseg.support.tables import read_table
from tests.helpers import ROOT, TINY, build_command, build_set_options


def list_files(*patterns):
    return {path.relative_to(ROOT).as_posix() for pattern in patterns for path in ROOT.glob(pattern)}


def test_the_version_matches_pyproject():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == fedseg.__version__


def test_editors_can_read_the_public_signatures():
    functions = [getattr(fedseg, name) for name in fedseg.__all__]
    functions += [method for cls in (fedseg.Segmenter, ScoreSheet, Table) for method in vars(cls).values()]
    signatures = {
        function.__qualname__: inspect.signature(function) for function in functions if inspect.isfunction(function)
    }
    assert str(signatures["score_masks"]).endswith("pd.DataFrame'")


def test_the_wheel_contains_the_package_and_presets_and_runs_the_demo(cohort, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged_files = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(tmp_path / "site")
    bundled = {
        f"fedseg/{name}" for name in list_files("experiments/**/*.toml", "experiments/*.py", "partitions/*.toml")
    }
    assert packaged_files == list_files("fedseg/**/*.py", "fedseg/py.typed", "fedseg/reporting/review.*") | bundled

    subprocess_options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "text": True}
    (wheel_license,) = tmp_path.glob("site/*.dist-info/licenses/LICENSE")
    wheel_license.write_text(wheel_license.read_text() + "From the wheel.\n")
    script = "import pathlib, fedseg.exporting.bundle as s; s.write_scripts(pathlib.Path()); print(s.__file__)"
    assert subprocess.check_output([sys.executable, "-c", script], **subprocess_options).startswith(str(tmp_path))
    assert (tmp_path / "scripts" / "LICENSE").read_text() == (ROOT / "LICENSE").read_text() + "From the wheel.\n"
    # The demo reuses an existing cohort, and this one is 30 times smaller than its own.
    shutil.copytree(cohort, tmp_path / "fedseg-demo" / "synthetic-data")
    demo = build_command("demo", *build_set_options("training.rounds=1", "data.spacing=10.0", "runtime.threads=1"))
    output = subprocess.check_output(demo, stderr=subprocess.STDOUT, **subprocess_options)
    assert "leaked" not in output
    assert output.count("unseen cases by client (3 unseen cases; data set: synthetic data, 11 of 341 cases)") == 2
    assert "Synthetic data." in (tmp_path / "fedseg-demo" / "report.html").read_text()
    rows = read_table(tmp_path / "fedseg-demo/federated/evaluation/cases.csv")
    unseen_rows = [row for row in rows if row["split"] == "unseen"]
    assert len(unseen_rows) == 3 * 3
    assert [row["case"] for row in unseen_rows if row["truth_ml"] == "0.0"] == ["FeTS21_Test_011"]


def test_the_flower_bundle_contains_only_the_app(checkout, tmp_path):
    (tmp_path / "app.fab").write_bytes(build_fab_from_disk(checkout))
    with zipfile.ZipFile(tmp_path / "app.fab") as bundle:
        packaged_files = set(bundle.namelist()) - {".info/CONTENT"}
    code = list_files("fedseg/**/*.py", "clients/*.py", "server/*.py")
    assert packaged_files == code | list_files(
        "experiments/**/*.toml", "partitions/*.toml", "pyproject.toml", "LICENSE"
    )


def test_the_in_process_engine_needs_neither_flower_nor_ray(cohort, tmp_path):
    script = "import sys; sys.modules.update(flwr=None, ray=None); import fedseg; fedseg.run(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", script, TINY, cohort, tmp_path / "run"], check=True)
    assert (tmp_path / "run" / "report.html").exists()
