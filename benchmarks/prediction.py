"""Mean Dice of runs' models on the cases that each did not train on, for each inference variant.

python -m benchmarks.prediction DATA RUN... [--variants VARIANT...]
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fedseg.data.discovery import discover_cases
from fedseg.inference.ensemble import Ensemble
from fedseg.metrics.results import THRESHOLDS_MM3
from fedseg.metrics.scores import score_case
from fedseg.models.model_file import load_model
from fedseg.runs.directory import RunDirectory
from fedseg.support.devices import DeviceConfig
from fedseg.tasks.brats.task import GLIOMA, MODALITIES
from fedseg.tasks.registry import get_small_region_rule

VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "mirror": {"mirror": True},
    "one-pass": {"one_pass": True},
    "bfloat16": {"device_config": DeviceConfig(torch.device("cpu"), torch.bfloat16)},
    **{f"no-{modality}": {"without": [modality]} for modality in MODALITIES},
}


def measure_dice(data: Path, runs: list[Path], variant: str) -> None:
    dice = defaultdict(list)
    rule = get_small_region_rule(GLIOMA)
    assert rule
    for run in map(RunDirectory, runs):
        scored = {case.case for case in run.read_manifest().select_cases(None, "validation", "unseen")}
        model = load_model(run.model())
        # Bypasses the check for missing channels, to measure the Dice that it prevents.
        model = replace(model, metadata=model.metadata.model_copy(update={"modalities_optional": True}))
        options: dict[str, Any] = {"device_config": DeviceConfig.select(), "mirror": False, **VARIANTS[variant]}
        ensemble = Ensemble([model], **options)
        for subject in (
            ensemble.read_subject(case, with_label=True) for case in discover_cases(data).cases if case.id in scored
        ):
            predicted = ensemble.predict(subject).raw_label_map
            spacing = subject.scans.grid.spacing
            for min_volume in THRESHOLDS_MM3 if variant == "plain" else [0.0]:
                scores = score_case(rule.apply(predicted, spacing, min_volume), subject.ground_truth, GLIOMA, spacing)
                dice[min_volume].append(fmean(score.dice for score in scores if score.dice is not None))
    for min_volume, values in dice.items():
        print(
            f"{variant}, minimum ET volume {min_volume:g} mm^3: {fmean(values):.4f} over {len(values)} cases",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    for name in arguments.variants:
        measure_dice(arguments.data, arguments.runs, name)
