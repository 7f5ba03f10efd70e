"""The base class and the value types of every group of settings."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

from fedseg.support.names import normalize_name


class Settings(BaseModel):
    """An immutable group of settings that rejects unknown keys. Its field docstrings are the settings' help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def is_plan_pending(info: ValidationInfo) -> bool:
    """Return whether the planner has yet to replace the defaults, which rules out cross-field validation."""
    return bool(info.context and info.context["awaits_plan"])


def _broadcast_to_axes(value: object) -> object:
    return (value,) * 3 if isinstance(value, int | float) else value


def wrap_scalar(value: object) -> object:
    """Wrap a single string or integer in a tuple, for a setting that takes one or more values."""
    return (value,) if isinstance(value, str | int) else value


def _reduce_if_isotropic(value: float | tuple[float, ...]) -> float | tuple[float, ...]:
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


Count = Annotated[int, Field(gt=0, strict=True)]
Positive = Annotated[float, Field(gt=0, strict=True)]
NonNegative = Annotated[float, Field(ge=0, strict=True)]
Probability = Annotated[float, Field(ge=0, le=1, strict=True)]
BelowOne = Annotated[float, Field(ge=0, lt=1, strict=True)]
Name = Annotated[str, BeforeValidator(lambda value: normalize_name(str(value)))]
Names = Annotated[tuple[Name, ...], BeforeValidator(wrap_scalar)]
Millimeters = Annotated[float, Field(ge=0.01, le=50, strict=True)]
Spacing = Annotated[Millimeters | tuple[Millimeters, Millimeters, Millimeters], AfterValidator(_reduce_if_isotropic)]
Patch = Annotated[tuple[Count, Count, Count], BeforeValidator(_broadcast_to_axes)]
