"""A discovered file, and the rules that give the files of one case the same case id."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from fedseg.data.case import Source
from fedseg.data.descriptors import DatasetDescriptor
from fedseg.data.splits import Split
from fedseg.imaging.nifti import get_nifti_stem
from fedseg.imaging.readers import get_image_stem
from fedseg.support.names import casefold_id
from fedseg.tasks.registry import find_channel_name
from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.spec import LABEL_ROLE

# Words for a file's format, content or processing. A name made only of these does not identify a case.
_GENERIC_WORD = re.compile(
    r"nifti|niftis|nii|gz|dcm2niix?|dicom|anat|anatomical|structural|mri?|mpmri|ct|brain|head|"
    r"(image|img|scan|volume|file|export|output|input|result|label|mask|seg|segmentation|annotation)s?|imaging|series|"
    r"data|dir|out|raw|bet|norm|normali[sz]ed|(pre)?processed|preproc|(co)?registered|converted|stripped|final",
    re.IGNORECASE,
)
# Names that identify a visit, but not the patient.
_VISIT_NAME = re.compile(
    r"(ses|session|visit|timepoint|time|tp|week|month|day|fu|follow[-_ ]?up)[-_ ]?\d*|ses-\w+|t\d|"
    r"baseline|(pre|post)[-_ ]?(op|rt|treatment)?|\d{4}[-_.]\d\d[-_.]\d\d|\d\d[-_.]\d\d[-_.]\d{4}",
    re.IGNORECASE,
)
# The BrainLes preprocessor appends this to the name of a case's directory.
_TOOL_SUFFIX = "_brainles"
_PREFIXED_LABEL_ID = re.compile(
    r"(?:seg|segm|segmentation|label|mask|gt|(?:ground[-_ ]?)?truth|annotation)s?(?=[-_ \d])[-_ ]*(?P<key>.*\d.*)"
)


@dataclass(frozen=True, eq=False)
class DiscoveredFile:
    """A candidate for one channel or the label of a case."""

    case_id: str
    role: str
    """A channel name, or LABEL_ROLE."""
    source: Source
    scheme: LabelScheme | None = None
    """The label scheme that the file's naming convention implies."""
    descriptor: DatasetDescriptor | None = None
    rank: int = 0
    """Among a case's files with the same role, the one with the lowest rank is used."""
    directory: Path | None = None
    """The directory that it was found in. None if a manifest or a dataset.json assigns it to its case."""
    case_directory: Path | None = None
    """The directory that provides the case id, if the file name does not."""
    is_role_assumed: bool = False
    """Whether the file name specifies no role. Files whose names do take precedence."""
    held_out: Split | None = None
    """The split that its data set assigns to it, if that is not training."""
    patient: str = ""
    """A pseudonym of its DICOM PatientID."""

    @property
    def is_label(self) -> bool:
        return self.role == LABEL_ROLE

    @property
    def case_key(self) -> str:
        """The case id in the form in which ids are compared."""
        return casefold_id(self.case_id)


def get_stem(path: Path) -> str:
    """Return the file name without its extension, or "" if `path` is not a NIfTI, NRRD or MetaImage file."""
    return get_image_stem(path.name) or ""


def to_absolute_path(path: Path) -> Path:
    """Make `path` absolute. Keep symbolic links unless it contains "..", because their names may be case ids."""
    return path.resolve() if ".." in path.parts else path.absolute()


def is_generic_name(name: str) -> bool:
    """Return whether `name` has only words such as "nifti" or "raw", and so cannot be a case id."""
    return all(_GENERIC_WORD.fullmatch(word) for word in re.split(r"[-_. ]+", name) if word)


def derive_case_id(path: Path, stem: str | None) -> str:
    """Return `stem` if it can be a case id, and otherwise the id that the directories of `path` imply."""
    return stem if stem and not is_generic_name(stem) else find_case_directory(path.parent)[1]


def find_case_directory(directory: Path) -> tuple[Path, str]:
    """Return the nearest directory at or above `directory` that names a case, and the case id.

    The id is `P1` for P1/NIfTI, and `P1_baseline` for P1/baseline. It does not depend on the data root.
    """
    candidates = (path for path in (directory, *directory.parents[:-1]) if not _is_generic_directory(path))
    case_directory = next(candidates, directory)
    case_id = case_directory.name.removesuffix(_TOOL_SUFFIX)
    if _VISIT_NAME.fullmatch(case_id) and (patient_directory := next(candidates, None)):
        case_id = f"{patient_directory.name}_{case_id}"
    return case_directory, case_id


def _is_generic_directory(directory: Path) -> bool:
    is_channel = bool(find_channel_name(directory.name)) and len(list(directory.glob("[!.]*.nii*"))) == 1
    return is_generic_name(directory.name) or is_channel or _is_repeated_per_patient(directory)


def _is_repeated_per_patient(directory: Path) -> bool:
    """Return whether `directory` is its parent's only image directory, and most siblings of the parent have one too.

    This recognizes generic names in any language, such as P1/Konvertiert and P2/Konvertiert.
    """
    name, parent = directory.name, directory.parent
    if re.search(r"\d", name) or _VISIT_NAME.fullmatch(name) or not re.search(r"\d", parent.name):
        return False
    try:
        if any(path.parent != directory for path in parent.glob("*/*.nii*")):
            return False
        siblings = [path for path in parent.parent.iterdir() if path.is_dir()][:20]
        match_count = sum((sibling / name).is_dir() for sibling in siblings)
    except OSError:
        return False
    return match_count > max(1, len(siblings) / 2)


def disambiguate_case_ids(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Prefix the case ids that several directories share: north/01 and south/01 become `north_01` and `south_01`."""
    directories_by_key: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        if file.case_directory and not file.is_label:
            directories_by_key[file.case_key].add(file.case_directory)
    new_ids: dict[Path | None, str] = {}
    for directories in directories_by_key.values():
        outermost = [directory for directory in directories if directories.isdisjoint(directory.parents)]
        if len(outermost) > 1:
            common_path = os.path.commonpath(outermost)
            new_ids |= {directory: "_".join(directory.relative_to(common_path).parts) for directory in outermost}
    return [
        replace(file, case_id=new_ids[file.case_directory]) if file.case_directory in new_ids else file
        for file in files
    ]


def merge_id_variants(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Replace case ids that differ only in repeated or trailing separators (`p1_t1`, `p1__seg`) by the shortest."""
    groups = defaultdict(list)
    for file in files:
        groups[re.sub(r"([-_ ])[-_ ]+", r"\1", file.case_key).rstrip("-_ ")].append(file)
    merged_ids: dict[DiscoveredFile, str] = {}
    for group in groups.values():
        roles = [(file.role, file.is_role_assumed) for file in group]
        # Two files with the same role belong to two cases.
        if len(set(roles)) == len(roles) and len({file.case_key for file in group}) > 1:
            merged_ids |= dict.fromkeys(group, min((file.case_id for file in group), key=len))
    return [replace(file, case_id=merged_ids[file]) if file in merged_ids else file for file in files]


def prefer_nifti(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Drop the `files` in other formats that NIfTI files were converted from, or that would add an unlabeled case."""
    nifti_files = {file for file in files if get_nifti_stem(file.source.path.name)}
    nifti_roles = {(file.case_key, file.role, file.is_role_assumed) for file in nifti_files}
    case_keys = {file.case_key for file in files if file.is_label or file in nifti_files}
    has_nifti_labels = any(file.is_label for file in nifti_files)

    def is_redundant(file: DiscoveredFile) -> bool:
        has_twin = (file.case_key, file.role, file.is_role_assumed) in nifti_roles
        return has_twin or (has_nifti_labels and file.case_key not in case_keys)

    return [file for file in files if file in nifti_files or not is_redundant(file)]


def pair_prefixed_labels(files: list[DiscoveredFile]) -> list[DiscoveredFile]:
    """Make `segmentation-7` the label of `volume-7`, as in LiTS, and `label0007` that of `img0007`, as in BTCV."""
    labeled_keys = {file.case_key for file in files if file.is_label}
    complete_keys = labeled_keys & {file.case_key for file in files if not file.is_label}
    unpaired = [file for file in files if file.case_key not in complete_keys]
    label_keys = {
        file: match["key"].lstrip("0")
        for file in unpaired
        if (file.is_label or file.is_role_assumed) and (match := _PREFIXED_LABEL_ID.fullmatch(file.case_key))
    }
    image_ids = defaultdict(set)
    for file in unpaired:
        if file not in label_keys:
            for key in (file.case_key, re.sub(r"^[a-z]+[-_ ]*", "", file.case_key)):
                image_ids[key.lstrip("0")].add(file.case_id)
    case_ids = {file: min(image_ids[key]) for file, key in label_keys.items() if len(image_ids[key]) == 1}
    if not case_ids:
        return files
    # A prefixed file whose image is missing also becomes a label, so that it is never used as an image.
    labels = {
        file.source.path: replace(
            file,
            case_id=case_ids.get(file, file.case_id),
            role=LABEL_ROLE,
            source=Source(file.source.path),
            rank=0,
            is_role_assumed=file not in case_ids,
        )
        for file in label_keys
    }
    return [file for file in files if file not in label_keys] + list(labels.values())
