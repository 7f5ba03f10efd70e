import pytest
import torch

from fedseg.tensors import is_all_finite, join_groups, load_tensors, save_tensors, split_groups


def test_aliased_tensors_can_be_saved(tmp_path):
    delta = {"weight": torch.arange(3.0)}
    save_tensors(tmp_path / "memory", join_groups({"last": delta, "best": delta}))
    torch.testing.assert_close(split_groups(load_tensors(tmp_path / "memory")), {"last": delta, "best": delta})


@pytest.mark.parametrize(
    ("value", "is_finite"), [(3e38, True), (torch.inf, False), (-torch.inf, False), (torch.nan, False)]
)
def test_is_all_finite_detects_nan_and_infinity_but_not_overflow(value, is_finite):
    tensors = {"count": torch.tensor(3), "none": torch.zeros(0), "weight": torch.tensor([1, value, value])}
    assert is_all_finite(tensors) == is_finite
    assert is_all_finite({})
