"""Run the tutorial's commands on a subset of its dataset, for one round."""

import json
import re
import shlex

from fedseg.support.tables import read_table
from tests.helpers import ROOT, build_set_options

ONE_STEP_OPTIONS = build_set_options(
    "training.rounds=1", "training.steps=1", "runtime.engine=inprocess", "runtime.threads=1"
)
LABELED_CASE_COUNT = 40
UNLABELED_CASE_COUNT = 2


def link_decathlon_subset(source_root, data_root):
    """Create a Decathlon dataset in `data_root` from links to the first cases of `source_root`."""
    file_names = sorted(path.name for path in (source_root / "imagesTr").iterdir())
    labeled_names = file_names[:LABELED_CASE_COUNT]
    unlabeled_names = file_names[LABELED_CASE_COUNT:][:UNLABELED_CASE_COUNT]
    for directory, names in {"imagesTr": labeled_names, "labelsTr": labeled_names, "imagesTs": unlabeled_names}.items():
        (data_root / directory).mkdir(parents=True)
        for name in names:
            (data_root / directory / name).symlink_to(source_root / directory.replace("Ts", "Tr") / name)
    descriptor = json.loads((source_root / "dataset.json").read_text())
    descriptor["training"] = [entry for entry in descriptor["training"] if (data_root / entry["image"]).exists()]
    descriptor["test"] = [f"./imagesTs/{name}" for name in unlabeled_names]
    (data_root / "dataset.json").write_text(json.dumps(descriptor))


def test_tutorial_commands_write_a_report_and_predictions(real_data, tmp_path, monkeypatch, cli, without_reports):
    link_decathlon_subset(real_data / "hippocampus", tmp_path / "Task04_Hippocampus")
    monkeypatch.chdir(tmp_path)

    for command_line in re.findall("^fedseg (.*)", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE):
        command, *arguments = shlex.split(command_line)
        result = cli(command, *arguments, *(ONE_STEP_OPTIONS if command == "run" else ()))
        assert result.exit_code == 0, result.output

    methods = [row["Method"] for row in read_table(tmp_path / "report/tables/validation-methods.csv")]
    assert methods == ["federated", "centralized"]
    assert len(read_table(tmp_path / "predictions/volumes.csv")) == UNLABELED_CASE_COUNT
