def create_files(root, *names):
    """Create empty files under `root`. A name without an extension gets .nii.gz."""
    for path in (root / (name if "." in name[-4:] else f"{name}.nii.gz") for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return root
