"""Group cases by patient, so that all visits of a patient get the same split."""

import re
from collections.abc import Mapping, Sequence

from fedseg.data.case import Case
from fedseg.data.splits import find_distinguishing_directories
from fedseg.support.names import casefold_id
from fedseg.tasks.registry import RELEASE_VISIT_PATTERNS, parse_case_id

PatientRules = Mapping[str, tuple[str, ...]]
"""Regular expressions by rule name."""

_STAGE = r"baseline|initial|recurrence|follow[-_ ]?up|(?:pre|post)(?:[-_]?(?:op|rt|treatment))?"
_VISIT_WORD = r"ses|session|visit|time|time[-_ ]?point|tp|follow[-_ ]?up|fu|week|month|frame"
_DATE = r"(?:19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d|\d\d[-_.]\d\d[-_.](?:19|20)\d\d"
_NUMBERED_VISIT = r"(?:scan|exam|study|mri?|post|v)[-_]?\d+|\d+[-_]?(?:days?|weeks?|months?)"
_SITE = r"(?:site|client|cent(?:re|er)|hospital|institution)[-_ ]?\d+"
_PATIENT = r"(?:p|pt|pat|patient|sub|subj|subject)[-_ ]?(?:id[-_ ]?)?\d+"
_GROUP = rf"{_SITE}|(?:batch|cohort|dataset|hosp|scanner|study|task)[-_ ]?\d+|t[12]|[\d.]+[td]|covid-?19"
_MONTH = r"jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_SPELLED_DATE = (
    rf"\d\d?[-_.]\d\d?[-_.](?:19|20)\d\d|\d\d?-?(?:{_MONTH})-?(?:19|20)\d\d|(?:19|20)\d\d-?(?:{_MONTH})-?\d\d?"
)
_TIMESTAMP = rf"(?:{_DATE}|{_SPELLED_DATE})(?:T?\d{{4,6}})?"
_VISIT_BEFORE_TEXT = rf"{_TIMESTAMP}(?:[-_. a-z].*)?|(?:(?:{_VISIT_WORD})[-_ ]?\d+|{_STAGE})[-_. ][a-z].*"
_NAMED_PATIENT = rf"(?:.*[-_. ])?(?:{_PATIENT}|case[-_ ]?\d+|(?:patient|subject)[-_ ]?[a-z]{{1,2}}|[\da-f]{{10,}})"
_NOT_A_VISIT = (
    rf"(?:{_GROUP})[-_. ](?:{_VISIT_BEFORE_TEXT})",
    # In H1_20200101_0007 the last number counts patients.
    rf"(?!{_NAMED_PATIENT}[-_. ])\D*\d\d?\D*[-_. ]{_TIMESTAMP}[-_. ][a-z]?\d+",
    r"\d+(?:\.\d+){5,}",  # a DICOM UID
)
# In each pattern for a visit's id, group 1 is the patient id.
PATIENT_RULES: PatientRules = {
    "release_visit": (*RELEASE_VISIT_PATTERNS, r"(sub-[a-z\d]+)_.+"),  # the last is BIDS
    "inner_visit": (
        # A description may follow the visit, but no patient id: fdg_0011f3deaf_03-23-2003-NA-PET-CT-10445 (autoPET).
        rf"(?!(?:{'|'.join(_NOT_A_VISIT)})$)(.*?\d.*?|{_NAMED_PATIENT})"
        rf"(?!.*[-_. ](?:{_PATIENT}|case[-_ ]?\d+)(?:[-_. ]|$))[-_. ](?:{_VISIT_BEFORE_TEXT})",
        rf"{_TIMESTAMP}[-_. ]({_PATIENT})(?:[-_. ]\D*)?",
    ),
    "final_visit": (
        rf"(.+?)[-_. ](?:(?:{_VISIT_WORD})[-_ ]?\d+[a-z]?|{_STAGE})(?:[-_. ]\d+)*",
        # After a site's name, or a name without digits, a number is more likely to count patients than visits.
        rf"(?!{_SITE}[-_. ](?:{_NUMBERED_VISIT})$)(.*\d.*?)[-_. ](?:{_DATE}|{_NUMBERED_VISIT})",
    ),
    # A TCIA download has one directory per study, inside one directory per patient.
    "study_directory": (r"\d\d-\d\d-(19|20)\d\d-.+",),
}
_PATIENT_DIRECTORY = re.compile(_PATIENT, re.IGNORECASE)
# Inside a patient's directory these names are visits. Elsewhere they may be patients.
_VISIT_DIRECTORY = re.compile(rf"\d\d?|{_NUMBERED_VISIT}|{_DATE}|\D+", re.IGNORECASE)


def parse_patient_id(case_id: str, rules: PatientRules = PATIENT_RULES) -> str:
    """Return `case_id` without the part that identifies the visit: `p7` for `p7_visit2`."""
    patterns = (*rules["release_visit"], *rules["inner_visit"], *rules["final_visit"])
    matches = (re.fullmatch(pattern, case_id, re.IGNORECASE) for pattern in patterns)
    return next((match[1] for match in matches if match), case_id)


def infer_patients_from_directories(cases: Sequence[Case], rules: PatientRules) -> dict[str, str]:
    """Return the patient by case id, for the `cases` in a patient's directory: P7/2/ and P7/20190330/ belong to P7."""
    patients = {}
    ancestors = find_distinguishing_directories(cases)
    for case in cases:
        for name in (path.name for path in sorted(ancestors[case.id]) if _PATIENT_DIRECTORY.fullmatch(path.name)):
            if _VISIT_DIRECTORY.fullmatch(case.id.rpartition(f"{name}_")[2]):
                patients[case.id] = name
        for directory in (path for source in case.images.values() for path in source.path.parents[:2]):
            if any(re.fullmatch(pattern, directory.name) for pattern in rules["study_directory"]):
                parent = directory.parent
                if parent in ancestors[case.id] and re.fullmatch(rf"(?!{_SITE}$).*\d.*", parent.name, re.IGNORECASE):
                    patients[case.id] = parent.name
    return patients


def resolve_patients(
    case_ids: Sequence[str], stated_patients: Mapping[str, str], rules: PatientRules
) -> dict[str, str]:
    """Return the patient id of each of `case_ids`. `stated_patients`, by case id, take precedence over `rules`."""

    def get_patient_key(name: str) -> str:
        return casefold_id(parse_patient_id(name, rules))

    stated_by_key = {get_patient_key(case_id): patient for case_id, patient in stated_patients.items()}
    ids_by_key: dict[str, str] = {}
    patients = {}
    for case_id in case_ids:
        name = stated_patients.get(case_id) or stated_by_key.get(get_patient_key(case_id), case_id)
        # The id seeds the split. Using the first case's id keeps single-visit patients' splits independent of `rules`.
        patients[case_id] = ids_by_key.setdefault(get_patient_key(name), parse_case_id(case_id).patient_id or case_id)
    return patients
