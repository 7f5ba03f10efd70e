"""`fedseg predict`: segment cases with a model or an ensemble."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from fedseg.commands.load import Inference, ModelPaths
from fedseg.data.case import Case
from fedseg.data.discovery import discover_cases
from fedseg.data.discovery.sources import SOURCES_FILE, has_pseudonyms, write_source_table
from fedseg.errors import CaseOutOfMemoryError, FedsegError, ValidationErrors, is_out_of_memory, list_problems
from fedseg.imaging.nifti import write_volume
from fedseg.imaging.readers import list_dicom_files
from fedseg.imaging.writers import MASK_SUFFIXES, Mask, MaskFormat, SegmentInfo
from fedseg.inference.ensemble import Ensemble, Subject
from fedseg.inference.postprocessing import describe_removed_components, is_doubtful
from fedseg.inference.segmentation import Prediction
from fedseg.inference.writer import PredictionWriter
from fedseg.metrics.slices import extract_slice
from fedseg.reporting import review
from fedseg.reporting.colors import get_label_colors, parse_color, save_overlay
from fedseg.support.logging import format_truncated_list, log, track_progress
from fedseg.support.names import as_tuple
from fedseg.support.parallel import map_in_threads
from fedseg.support.tables import read_table, write_table
from fedseg.tasks.task import Task

_Row = dict[str, object]


def predict(
    model: ModelPaths,
    data: str | Path,
    out: str | Path,
    *,
    format: MaskFormat = "nifti",
    labels: str | Path | None = None,
    probabilities: bool = False,
    overlays: bool = False,
    inference: Inference | None = None,
) -> list[Path]:
    """Write a mask for each case to `out`, and the region volumes and confidence to volumes.csv.

    Args:
        model: A run directory or a model file, or a list of them to ensemble.
        data: One case's directory, a directory of cases in any supported layout, or a CSV manifest.
        out: The output directory. A mask that was edited there is never overwritten.
        format: "nifti" for <case>.nii.gz, "nrrd" for 3D Slicer's <case>.seg.nrrd, or, for DICOM input, "dicom-seg"
            for <case>.dcm.
        labels: The label scheme to write. Default: that of the data's release, or else the model's.
        probabilities: Also write probabilities/<case>_probabilities.nii.gz, with shape (x, y, z, region).
        overlays: Also write the offline viewer overlays/review.html, and overlays/<case>.png.
        inference: The inference options.

    Returns:
        The paths of the masks.

    Raises:
        FedsegError: Some cases are invalid. It lists all of them, and is raised after the valid ones are written.

    Example:
        fedseg.predict("runs/quick", "new-scans", "predictions", overlays=True)
    """
    if format not in MASK_SUFFIXES:
        raise FedsegError(f"format must be one of {', '.join(MASK_SUFFIXES)}, got '{format}'.")
    inference = inference or Inference()
    ensemble = inference.load_ensemble(model)
    discovery = discover_cases(Path(data).expanduser(), labels, model=ensemble.task_spec)
    if format == "dicom-seg":
        _validate_dicom_output(discovery.cases, ensemble.task, as_tuple(inference.without))
    table_path = Path(out).expanduser() / "volumes.csv"
    _read_volume_table(table_path, ensemble.task)  # rejects an unrelated file before anything is written
    page_path = table_path.parent / "overlays" / "review.html"
    if overlays:
        review.validate_page_path(page_path)
    inference_key = inference.compute_key(ensemble.digests, labels)
    writer = PredictionWriter(table_path.parent, inference_key, discovery.cases, [table_path], format)

    if dicom_cases := list(filter(has_pseudonyms, discovery.cases)):
        write_source_table(writer.path / SOURCES_FILE, dicom_cases)
    log_label_schemes(ensemble, discovery.cases)
    errors = list(discovery.problems)
    rows: dict[str, _Row] = {}
    try:
        for subject, prediction in predict_cases(
            ensemble, discovery.cases, writer, errors, require_labels=False, with_probabilities=probabilities
        ):
            rows[subject.case.id] = row = _build_volume_row(ensemble, subject, prediction)
            try:
                if probabilities:
                    _write_probabilities(writer, ensemble, subject, prediction)
                if overlays:
                    _write_overlays(writer, ensemble.task, subject, prediction, row)
            except FedsegError as error:
                errors += list_problems(error)
    finally:
        if rows:
            all_rows = _read_volume_table(table_path, ensemble.task) | rows
            write_table(table_path, _get_volume_columns(ensemble.task), all_rows.values())
            log.info("Wrote %d prediction(s) and volumes.csv to %s.", len(rows), writer.path)
            # Without `overlays`, an earlier page may list cases whose files have just been deleted as outdated.
            if (overlays or review.is_review_page(page_path)) and review.write_page(page_path):
                log.info("To review them, open %s in a browser.", page_path)
        if doubtful := [case_id for case_id, row in rows.items() if row["doubtful"]]:
            case_ids = format_truncated_list(doubtful)
            log.warning("%d prediction(s) have low confidence, so review them first: %s", len(doubtful), case_ids)
    if errors:
        raise ValidationErrors(errors)
    return list(map(writer.get_mask_path, rows))


def _validate_dicom_output(cases: Sequence[Case], task: Task, dropped_channels: Collection[str]) -> None:
    """Raise FedsegError unless the prediction of each of `cases` can be written as a DICOM-SEG."""
    from fedseg.imaging.dicom_writer import has_required_uids, validate_segment_names  # highdicom is slow to import

    case_ids_by_reason = defaultdict(list)
    for case in cases:
        # A prediction is on the grid of the first channel.
        paths = [source.path for name, source in case.get_sources(task).items() if name not in dropped_channels]
        if paths and not (files := list_dicom_files(paths[0])):
            case_ids_by_reason["are in another format"].append(case.id)
        elif paths and not has_required_uids(files[0]):
            case_ids_by_reason["lack the UIDs of their study, series, images or frame of reference"].append(case.id)
    if case_ids_by_reason:
        reasons = [
            f"{len(ids)} case(s) {text}: {format_truncated_list(ids)}" for text, ids in case_ids_by_reason.items()
        ]
        raise FedsegError(
            f"--format dicom-seg needs DICOM input for the SEG to refer to, but {'; '.join(reasons)}. "
            "Use --format nrrd or nifti."
        )
    validate_segment_names(list(task.group_predictable_labels()))


def log_label_schemes(ensemble: Ensemble, cases: Sequence[Case]) -> None:
    """Log each distinct label scheme in which the masks of `cases` will be written."""
    for scheme in dict.fromkeys(map(ensemble.get_label_scheme, cases)):
        log.info("Predictions use the label scheme %s.", scheme)


def predict_cases(
    ensemble: Ensemble,
    cases: Sequence[Case],
    writer: PredictionWriter,
    errors: list[str],
    require_labels: bool,
    stage: str = "Predicting",
    with_probabilities: bool = False,
) -> Iterator[tuple[Subject, Prediction]]:
    """Predict each valid case, write its mask and yield it. Append the messages of invalid cases to `errors`."""
    subjects = map_in_threads(lambda case: ensemble.read_subject(case, require_labels), cases, thread_count=2)
    for subject in track_progress(subjects, stage, len(cases)):
        if isinstance(subject, FedsegError):
            errors += list_problems(subject)
            continue
        try:
            prediction = ensemble.predict(subject, with_probabilities)
            writer.write_mask(subject.case, _build_mask(ensemble, subject, prediction))
        except FedsegError as error:
            errors += list_problems(error)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            errors.append(str(CaseOutOfMemoryError(subject.case.id)))
        else:
            yield subject, prediction


def _build_mask(ensemble: Ensemble, subject: Subject, prediction: Prediction) -> Mask:
    """Return `prediction` in the label scheme of `subject`, with all segments that the model can predict."""
    task, scheme = ensemble.task, ensemble.get_label_scheme(subject.case)
    voxels = scheme.encode(prediction.label_map, task)
    values = scheme.encode(np.arange(1, len(task.labels) + 1, dtype=np.uint8)[None, None], task).ravel().tolist()
    colors = list(get_label_colors(task.labels).values())
    indices = {name: task.labels.index(labels[0]) for name, labels in task.group_predictable_labels().items()}
    segments = [SegmentInfo(name, values[index], parse_color(colors[index])) for name, index in indices.items()]
    return Mask(voxels, subject.scans.grid, segments, ensemble.format_header_description(subject, voxels))


def _write_probabilities(
    writer: PredictionWriter, ensemble: Ensemble, subject: Subject, prediction: Prediction
) -> None:
    assert prediction.probabilities is not None
    maps = np.moveaxis(prediction.probabilities, 0, -1)
    description = f"fedseg probabilities of {' '.join(ensemble.task.region_names)} {ensemble.format_warnings(subject)}"
    path = writer.path / "probabilities" / f"{subject.case.id}_probabilities.nii.gz"
    writer.write_file(subject.case, path, lambda target: write_volume(target, maps, subject.scans.grid, description))


def _write_overlays(writer: PredictionWriter, task: Task, subject: Subject, prediction: Prediction, row: _Row) -> None:
    """Write the case's script for the review page, and its PNG. `row` is its row of volumes.csv."""
    case, label_map = subject.case, prediction.label_map
    summary = {key: row[key] for key in ("case", "confidence", "doubtful", "note")}
    path = writer.path / "overlays" / f"{case.id}.js"
    writer.write_file(case, path, lambda target: review.write_case(target, summary, subject.scans, label_map, task))
    overlay = extract_slice(subject.image, subject.crop_info, task, label_map, label_map)
    writer.write_file(case, path.with_suffix(".png"), lambda target: save_overlay(target, overlay))


def _get_volume_columns(task: Task) -> list[str]:
    return ["case", *(f"{region}_ml" for region in task.region_names), "labels", "note", "confidence", "doubtful"]


def _build_volume_row(ensemble: Ensemble, subject: Subject, prediction: Prediction) -> _Row:
    """Return the row of volumes.csv for one case."""
    volumes_ml = ensemble.task.compute_volumes_ml(prediction.label_map, subject.crop_info.grid_spacing)
    return {
        "case": subject.case.id,
        **{f"{region}_ml": round(volume, 3) for region, volume in volumes_ml.items()},
        "labels": ensemble.get_label_scheme(subject.case).name,
        "note": f"{ensemble.format_warnings(subject)} {describe_removed_components(prediction.removed_ml)}".strip(),
        "confidence": prediction.confidence,
        "doubtful": is_doubtful(prediction.confidence),
    }


def _read_volume_table(path: Path, task: Task) -> dict[str, _Row]:
    """Return the rows of an existing volumes.csv by case ID. Raise if its columns are not those for `task`."""
    rows = read_table(path) if path.exists() else []
    columns = _get_volume_columns(task)
    if any(list(row) != columns for row in rows):
        raise FedsegError(
            f"{path} exists and does not have this model's columns ({', '.join(columns)}). Choose another output "
            "directory."
        )
    return {row["case"]: dict(row) for row in rows}
