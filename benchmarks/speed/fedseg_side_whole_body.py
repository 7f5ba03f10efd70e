"""fedseg's side of the whole-body rows. Each function is the only work of its process, and returns its cost."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import fedseg
from benchmarks.speed.timing import run_function_from_argv
from benchmarks.speed.whole_body import HU_PER_LABEL, MAX_HU, get_process_cost, set_weights
from fedseg.data.cohort.loading import Cohort, load_cohort
from fedseg.data.config import DataSettings
from fedseg.data.fingerprint import compute_fingerprint
from fedseg.data.validation import prepare_cohort
from fedseg.tasks.task import IntensityWindow

_WINDOW = IntensityWindow(low=0, high=MAX_HU, mean=0, deviation=HU_PER_LABEL, is_hounsfield=True)


def _load_cohort(dataset: Path) -> Cohort:
    return load_cohort(dataset, DataSettings(validation_share=0.0))


def create_model(dataset: Path, spacing: float, widths: list[int]) -> None:
    """Save network A with `widths` beside `dataset`, with weights that segment it."""
    from fedseg.config import load_experiment
    from fedseg.federation.context import build_model_metadata
    from fedseg.models.model_file import Model, save_model
    from fedseg.models.registry import get_state_dict

    experiment = load_experiment("networks/a-nnunet", {"data.spacing": spacing, "network.widths": widths})
    metadata = build_model_metadata(experiment, _load_cohort(dataset).task.with_windows([_WINDOW]))
    network = metadata.build_network()
    encoder, decoder = (
        [network.get_submodule(f"{level}.{index}.0") for index in (0, 1)] for level in ("encoder.0", "decoder.0.blocks")
    )
    set_weights(encoder, decoder, network.get_submodule("heads.0"))
    save_model(dataset.with_suffix(".safetensors"), Model(metadata, get_state_dict(network)))


def prepare_cases(dataset: Path, spacing: float) -> dict[str, float]:
    """Fingerprint, check and preprocess `dataset`, as a run does before it trains."""
    cache = dataset.with_suffix(".cache")
    shutil.rmtree(cache, ignore_errors=True)
    cohort = _load_cohort(dataset)
    compute_fingerprint(cohort, cache)
    prepare_cohort(
        replace(cohort, task=cohort.task.with_windows([_WINDOW])), DataSettings(spacing=spacing, cache=cache)
    )
    return get_process_cost()


def predict_cases(dataset: Path) -> dict[str, float]:
    output_directory = dataset.with_suffix(".fedseg")
    shutil.rmtree(output_directory, ignore_errors=True)
    inference = fedseg.Inference(device="cpu", precision="float32")
    fedseg.predict(dataset.with_suffix(".safetensors"), dataset / "imagesTr", output_directory, inference=inference)
    return get_process_cost()


def score_cases(dataset: Path, tool: str) -> dict[str, float]:
    """Score the predictions of `tool`. The result includes their mean Dice."""
    sheet = fedseg.score(dataset.with_suffix(f".{tool}"), dataset, dataset.with_suffix(".csv"), metrics=["nsd"])
    return get_process_cost() | {"dice": fmean(score.dice or 0 for scores in sheet.cases.values() for score in scores)}


if __name__ == "__main__":
    run_function_from_argv(globals())
