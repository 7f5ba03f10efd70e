from fedseg.data.cohort.loading import load_cohort
from fedseg.data.config import DataSettings


def create_empty_cases(root, ids):
    """Create one empty image for each of `ids`, which suffices until a scan is read."""
    root.mkdir(exist_ok=True)
    for case in ids:
        (root / f"{case}_t1.nii").touch()
    return root


def load_listed_cohort(root, header, rows, seed=0, **settings):
    """Write a partition with `header` and `rows`, create the cases in its first column, and load the cohort."""
    rows = rows.split() if isinstance(rows, str) else rows
    create_empty_cases(root, [row.split(",")[0] for row in rows])
    (root / "partition.csv").write_text("\n".join([header, *rows]))
    return load_cohort(root, DataSettings(**settings), seed)


def get_splits(cohort):
    return {member.case.id: member.split for member in cohort.members}
