"""The BraTS tasks and label schemes: nested tumor regions, from skull-stripped and co-registered MRI."""

import re
from collections.abc import Collection, Mapping, Sequence

from fedseg.tasks.scheme import FOREGROUND, LabelScheme
from fedseg.tasks.task import Channel, Region, Task

MODALITIES = ("t1", "t1ce", "t2", "flair")

EDEMA = "oedema"
CORE = "core"
ENHANCING = "enhancing"
CAVITY = "cavity"
# The pediatric releases divide the core into these two.
SOLID = "NET"
CYST = "cyst"
# The radiotherapy target of BraTS-MEN-RT.
TARGET = "GTV"

WT = Region(name="WT", labels=(EDEMA, CORE, ENHANCING))
TC = Region(name="TC", labels=(CORE, ENHANCING), weight=1.5)
ET = Region(name="ET", labels=(ENHANCING,), weight=2.0)
RC = Region(name="RC", labels=(CAVITY,))
_PEDIATRIC_REGIONS = (
    WT.model_copy(update={"labels": (EDEMA, SOLID, CYST, ENHANCING)}),
    TC.model_copy(update={"labels": (SOLID, CYST, ENHANCING)}),
    ET,
    Region(name="NET", labels=(SOLID,)),
    Region(name="CC", labels=(CYST,)),
    Region(name="ED", labels=(EDEMA,)),
)
REGIONS = {WT, TC, ET, RC, *_PEDIATRIC_REGIONS}

REGION_ALIASES = {"wholetumor": "wt", "tumorcore": "tc", "enhancingtumor": "et"}
"""The abbreviation by full name, both as `get_name_key` returns them."""
OPTIONAL_REGIONS = ("WT", "ET", "RC", "NET", "CC", "ED", TARGET, FOREGROUND)
"""The regions that no patient of a site may have. A site whose tumors all lack a core is implausible."""

REGION_GLOSSARY = "WT is the whole tumour, TC its core and ET the enhancing tumour."
LABEL_STYLES = {
    EDEMA: ("oedema", "#2ca02c"),
    CORE: ("non-enhancing core", "#d62728"),
    ENHANCING: ("enhancing tumour", "#ffd92f"),
    CAVITY: ("resection cavity", "#00f0ff"),
}
"""The display name and color by label, as in the figures of Guo et al. 2023."""

# The first match counts: "non-enhancing core" before "enhancing core", and that before "tumor core".
_LABEL_NAME_PATTERNS = (
    ("unused", r"\b(empty|unused|missing)\b"),
    (CAVITY, r"cavity|resect|\brc\b"),
    (EDEMA, r"edema|whole ?tumou?r|^whole$|flair|peritumou?r|\b(ed|wt|snfh)\b"),
    (CORE, r"(non|not|un|without) ?(contrast )?enh|necro|\b(ncr|net|netc|ncet)\b"),
    (CYST, r"cyst|\bcc\b"),
    (ENHANCING, r"enhanc|\b(et|ce|cet|active tumou?r)\b"),
    (CORE, r"core|\btc\b"),
)


def build_brats_task(labels: Collection[str] = WT.labels, modalities: Collection[str] = MODALITIES) -> Task:
    """Return the task of a release with `labels` and `modalities`."""
    channels = tuple(Channel(name=modality) for modality in MODALITIES if modality in modalities)
    if TARGET in labels:
        # BraTS-MEN-RT has one scan, in native space and with the skull.
        return Task(channels=(Channel(name="t1ce"),), labels=(TARGET,), regions=(_make_region(TARGET),))
    if FOREGROUND in labels:
        # Other organs have T1 and T2 scans too.
        checks = "brain" if "flair" in modalities else None
        return Task(channels=channels, labels=(FOREGROUND,), regions=(_make_region(FOREGROUND),), checks=checks)
    regions: tuple[Region, ...] = _PEDIATRIC_REGIONS if CYST in labels and CORE not in labels else (WT, TC, ET)
    if CAVITY in labels:
        regions = (*regions, RC)
    region_labels = tuple(dict.fromkeys(label for region in regions for label in region.labels))
    return Task(channels=channels, labels=region_labels, regions=regions, overlapping=True, checks="brain")


def _make_region(label: str) -> Region:
    return Region(name=label, labels=(label,))


def make_scheme(name: str, values: dict[str, int], ignore: int | None = None) -> LabelScheme:
    """Return a scheme with `values` (by label) in which the pediatric sub-labels are parts of the core."""
    parts = {label: CORE for label in (SOLID, CYST) if label in values}
    return LabelScheme(name=name, values=values, ignore=ignore, parts=parts)


GLIOMA = build_brats_task()
"""The task of FeTS, and of BraTS 2017 to 2023."""

FETS = make_scheme("fets", {EDEMA: 2, CORE: 1, ENHANCING: 4})
BRATS2023 = make_scheme("brats2023", {EDEMA: 2, CORE: 1, ENHANCING: 3})
BRATS2024 = make_scheme("brats2024", {EDEMA: 2, CORE: 1, ENHANCING: 3, CAVITY: 4})
PEDS2024 = make_scheme("brats-peds2024", {EDEMA: 4, SOLID: 2, CYST: 3, ENHANCING: 1})
MEN_RT = make_scheme("brats-men-rt", {TARGET: 1})
DECATHLON = make_scheme("decathlon", {EDEMA: 1, CORE: 2, ENHANCING: 3})
RELEASE_SCHEMES = (FETS, BRATS2023, BRATS2024, PEDS2024, MEN_RT, DECATHLON)
SCHEMES_BY_DETAIL = (PEDS2024, BRATS2024, FETS, MEN_RT)
"""One scheme for each distinct task, the most detailed first."""


def matches_fets_values(values: Collection[float]) -> bool:
    """Return whether the label `values` include 4 but not 3, which no other scheme produces."""
    return FETS.values[ENHANCING] in values and set(values) <= set(FETS.values.values())


def match_label_values(entries: Mapping[str, Sequence[int]]) -> dict[str, int] | None:
    """Return the file value by BraTS label, if `entries` (values by name) are BraTS's tissues or nested regions."""
    value_sets: dict[str, set[int]] = {label: set() for label, _ in _LABEL_NAME_PATTERNS}
    for name, entry_values in entries.items():
        text = re.sub(r"[\W_]+", " ", name.lower()).strip()
        label = next((label for label, pattern in _LABEL_NAME_PATTERNS if re.search(pattern, text)), None)
        if label is None:
            return None
        value_sets[label].update(entry_values)
    # A region's values include those of the regions inside it.
    enhancing, cyst = value_sets[ENHANCING], value_sets[CYST]
    core = sorted(value_sets[CORE] - enhancing - cyst)
    edema = value_sets[EDEMA] - value_sets[CORE] - enhancing - cyst
    # Before 2017, necrosis and non-enhancing tumor had separate values.
    core_labels = (SOLID,) if cyst else (CORE, SOLID)
    others = {EDEMA: edema, CYST: cyst, ENHANCING: enhancing, CAVITY: value_sets[CAVITY]}
    if not (edema and enhancing and 0 < len(core) <= len(core_labels)) or max(map(len, others.values())) > 1:
        return None
    values = dict(zip(core_labels, core, strict=False))
    values |= {label: min(value_set) for label, value_set in others.items() if value_set}
    # Labels that share a value, such as a cavity inside the whole tumor, define a custom task.
    return values if len(set(values.values())) == len(values) else None
