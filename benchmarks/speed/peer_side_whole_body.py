"""nnU-Net's side of the whole-body rows. Each function is the only work of its process, and returns its cost."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from benchmarks.speed.timing import run_function_from_argv
from benchmarks.speed.whole_body import HU_PER_LABEL, MAX_HU, get_process_cost, set_weights

_CONFIGURATION = "3d_fullres"


def create_plans(dataset: Path, planning_dataset: str, spacing: float, widths: list[int]) -> None:
    """Plan on the small `planning_dataset`, and save the plans beside `dataset` with `spacing` and `widths`."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as api

    dataset_ids = [int(planning_dataset.removeprefix("Dataset")[:3])]
    api.extract_fingerprints(dataset_ids, num_processes=1, verbose=False)
    with mock.patch.dict(os.environ, nnUNet_n_proc_DA="1"):  # its planner reads this as a thread count
        api.plan_experiments(dataset_ids)
    plans = json.loads(Path(os.environ["nnUNet_preprocessed"], planning_dataset, "nnUNetPlans.json").read_text())  # noqa: SIM112
    window = {"percentile_00_5": 0, "percentile_99_5": MAX_HU, "mean": 0, "std": HU_PER_LABEL}
    plans["foreground_intensity_properties_per_channel"]["0"] |= window
    configuration = plans["configurations"][_CONFIGURATION]
    configuration |= {"patch_size": [128] * 3, "spacing": [spacing] * 3}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": len(widths),
        "features_per_stage": widths,
        "kernel_sizes": [[3] * 3] * len(widths),
        "strides": [[1] * 3] + [[2] * 3] * (len(widths) - 1),
        "n_conv_per_stage": [2] * len(widths),
        "n_conv_per_stage_decoder": [2] * (len(widths) - 1),
        "norm_op": "torch.nn.BatchNorm3d",
    }
    dataset.with_suffix(".json").write_text(json.dumps(plans))


def _load_plans(dataset: Path) -> tuple[Any, Any, Any]:
    """Return the plans, their configuration and the dataset.json of `dataset`."""
    plans = PlansManager(str(dataset.with_suffix(".json")))
    return plans, plans.get_configuration(_CONFIGURATION), json.loads((dataset / "dataset.json").read_text())


def prepare_cases(dataset: Path) -> dict[str, float]:
    from nnunetv2.experiment_planning.dataset_fingerprint.fingerprint_extractor import DatasetFingerprintExtractor

    plans, configuration, descriptor = _load_plans(dataset)
    preprocessor = configuration.preprocessor_class(verbose=False)
    with tempfile.TemporaryDirectory(dir=dataset.parent) as directory:
        for label in sorted(dataset.glob("labelsTr/*")):
            case = ([str(dataset / "imagesTr" / label.name.replace(".nii", "_0000.nii"))], str(label))
            DatasetFingerprintExtractor.analyze_case(*case, plans.image_reader_writer_class)
            preprocessor.run_case_save(str(Path(directory, label.stem)), *case, plans, configuration, descriptor)
    return get_process_cost()


def predict_cases(dataset: Path) -> dict[str, float]:
    """Predict with the streaming predictor. The default one would hold 74 GB of logits."""
    from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    plans, configuration, descriptor = _load_plans(dataset)
    network = get_network_from_plans(
        configuration.network_arch_class_name,
        configuration.network_arch_init_kwargs,
        configuration.network_arch_init_kwargs_req_import,
        input_channels=1,
        output_channels=len(descriptor["labels"]),
        deep_supervision=False,
    )
    encoder, decoder = (
        [block.conv for block in stage.convs] for stage in (network.encoder.stages[0][0], network.decoder.stages[-1])
    )
    set_weights(encoder, decoder, network.decoder.seg_layers[-1])
    with nnUNetPredictorStreaming(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False) as predictor:
        predictor.manual_initialization(
            network, plans, configuration, [network.state_dict()], descriptor, "nnUNetTrainer", None
        )
        predictor.predict_from_files_streaming(str(dataset / "imagesTr"), str(dataset.with_suffix(".nnunet")))
    return get_process_cost()


if __name__ == "__main__":
    run_function_from_argv(globals())
