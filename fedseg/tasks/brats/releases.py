"""The file names, case ids and lesion rules of the brain tumor releases and their preprocessing tools."""

import re
from collections.abc import Iterator

from fedseg.tasks.brats.task import BRATS2023, BRATS2024, DECATHLON, FETS, MEN_RT, PEDS2024
from fedseg.tasks.scheme import LabelScheme
from fedseg.tasks.spec import LABEL_ROLE, ParsedFileName
from fedseg.tasks.task import LesionRule

FILE_NAME_EXAMPLE = "<case>_t1.nii.gz, _t1ce, _t2, _flair and _seg"
MODALITY_ALIASES = {
    "t1": ("t1", "t1n", "t1w", "t1_pre"),
    "t1ce": ("t1_ce", "t1c", "t1_gd", "t1_gad", "t1_post", "t1w_ce", "t1w_gd", "t1_contrast", "ct1", "cet1"),
    "t2": ("t2", "t2w"),
    "flair": ("flair", "t2f", "t2_flair", "t2w_flair", "fla"),
}
"""The lowercase names of each modality in file names and descriptors. An underscore also matches "-" or nothing."""
CONTRAST_ENHANCED_MODALITIES = {"t1": "t1ce", "t1ce": "t1ce"}
"""By modality, the channel of a scan that was acquired with contrast agent."""
# The FeTS tool writes automatic segmentations here, under names that look like labels.
FETS_QC_DIRECTORY = "segmentationsforqc"
# BraTS 2020 has one label under another case's id.
MISNAMED_LABEL_SUFFIX = "_Segm"


def _iter_modality_suffixes() -> Iterator[tuple[str, ParsedFileName]]:
    # BrainLes keeps its input, which has a skull, near its output. UCSF-PDGM has each scan with and without `_bias`.
    ranks = {"_bet_raw": -2, "_bet_normalized": -1, "": 0, "_(bet|brain|bias|(skull_)?stripped)": 1}
    for modality, aliases in MODALITY_ALIASES.items():
        pattern = f"({'|'.join(aliases)})"
        yield from ((pattern + suffix, ParsedFileName(None, modality, rank)) for suffix, rank in ranks.items())
        # Later versions of the FeTS tool use other aliases and other label values.
        yield f"brain_{modality}", ParsedFileName(None, modality, scheme=FETS)
        yield f"brain_{pattern}", ParsedFileName(None, modality)


_SEGMENTATION = "(seg|segm|segmentations?|label)"
FILE_NAME_SUFFIXES = [
    *_iter_modality_suffixes(),
    (_SEGMENTATION, ParsedFileName(None, LABEL_ROLE)),
    (f"(tumou?r|lesion)_({_SEGMENTATION}|mask)", ParsedFileName(None, LABEL_ROLE)),
    (f"(annotation_|brain_)?final_{_SEGMENTATION}", ParsedFileName(None, LABEL_ROLE, scheme=FETS)),
    ("glistrboost_manuallycorrected", ParsedFileName(None, LABEL_ROLE, scheme=FETS)),
    ("gtv|gt|truth|ground_truth", ParsedFileName(None, LABEL_ROLE, rank=1)),
    # Brain masks and uncorrected automatic labels.
    (f"brain_(parenchyma_)?({_SEGMENTATION}|mask)|glistrboost|automated_approx_segm", ParsedFileName(None, None)),
]
"""Regular expressions for the end of a file's stem, each with its meaning."""

# From 2023 on, a BraTS id ends in the visit number.
NUMBERED_VISIT_ID = re.compile(r"(BraTS-\w+-\d{5})-\d{3}", re.IGNORECASE)
VISIT_PATTERNS = (
    NUMBERED_VISIT_ID.pattern,
    r"(BraTS-MEN-RT-\d{4})-\d+",
    r"(BraTS1[789]_[a-z\d]+_[a-z\d]+)_\d",
    r"(BraTSReg_\d{3})_\d\d(?:_\d+)?",
    r"(UPENN-GBM-\d{5})_\d\d",
    r"(UCSF-PDGM-\d+)(?:_FU\d+d)?(?:_nifti)?",
    r"(100\d{3})[a-h]",  # UCSF-BMSR
    r"(RHUH-\d{4})_\d",
)
"""Regular expressions for the id of a visit, whose group identifies the patient."""
# The group is the source collection, such as CBICA or TCIA03.
COLLECTION_ID = re.compile(r"BraTS1[789]_([a-z\d]+)_.+", re.IGNORECASE)
FETS_2021_SOURCE_ID = re.compile(r"BraTS(17|18|19|20|2021)_", re.IGNORECASE)
PARTLY_LABELED_ID = re.compile(r"UPENN-GBM-\d+_\d+|TCGA-\w\w-\w{4}_.+", re.IGNORECASE)
# The post-treatment gliomas of 2024 have visit numbers from 100.
BRATS_2023_ID = re.compile(r"BraTS-(GLI-\d{5}-0\d\d|(SSA|PED|MEN|MET)-\d{5}-\d{3})", re.IGNORECASE)

_SCHEMES_BY_ID = {
    r"FeTS(21|2022)_.+": (FETS,),
    r"BraTS(17|18|19|20|2021)_.+": (FETS,),
    r"BraTS-GLI-\d{5}-1\d\d": (BRATS2024,),
    r"BraTS-PEDs?-\d{5}-\d{3}": (BRATS2023, PEDS2024),
    r"BraTS-MET-\d{5}-\d{3}": (BRATS2023, BRATS2024),
    r"BraTS-MEN-RT-\d+-\d+": (MEN_RT,),
    r"BraTS-\w+-\d{5}-\d{3}|BraTS-GoAT-\d{5}": (BRATS2023,),
    r"(?-i:BRATS)_\d{3}": (DECATHLON,),
    r"(UCSF-PDGM|UPENN-GBM)-\d+.*": (FETS,),
    # MU-Glioma-Post, whose 4 is a cavity, and other outputs of the FeTS tool.
    r"PatientID_\d+_Timepoint_\d+": (FETS, BRATS2024),
}

# The rules of BraTS 2023, by metric name. Its African and pediatric sub-challenges use the glioma rule.
LESION_RULES = {
    "lesion-gli": LesionRule(dilation_count=3, negligible_mm3=50),
    "lesion-men": LesionRule(dilation_count=1, negligible_mm3=50),
    "lesion-met": LesionRule(dilation_count=1, negligible_mm3=2),
}
DEFAULT_LESION_RULE = LESION_RULES["lesion-gli"]
LESION_RULES_BY_ID_PREFIX = {"BRATS-MEN-": LESION_RULES["lesion-men"], "BRATS-MET-": LESION_RULES["lesion-met"]}


def get_release_schemes(case_id: str) -> tuple[LabelScheme, ...]:
    """Return the possible label schemes, oldest first, of the first release whose id format matches `case_id`."""
    matches = (schemes for pattern, schemes in _SCHEMES_BY_ID.items() if re.fullmatch(pattern, case_id, re.IGNORECASE))
    return next(matches, ())
