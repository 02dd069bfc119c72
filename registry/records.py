"""Frozen, validated records, and how `--set key=value` changes them."""

from collections.abc import Callable, Mapping
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError

from registry.errors import UserError, unknown


class Record(BaseModel):
    """A frozen record that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], *, spell: Callable[[str], str] = str) -> Self:
        """Builds the record from what a user gave, as typed values or as text.

        Args:
            values: Field values. In text, `none` clears an optional field and commas separate a tuple's items.
            spell: Returns a field's name as the user writes it, for messages.
        """
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", spell(key), map(spell, cls.model_fields))
        try:
            return cls.model_validate({key: cls._from_text(key, value) for key, value in values.items()})
        except ValidationError as error:
            first = error.errors()[0]
            path = [str(part) for part in first["loc"]]
            subject = f"{spell(path[0])}={first['input']}" if path else "the settings"
            if first["type"] == "extra_forbidden":
                raise UserError(f"Unknown setting '{path[-1]}' in {path[0]}. Check its spelling.") from None
            if first["type"] == "missing":
                raise UserError(f"{spell(path[-1])} is missing. Give it.") from None
            raise UserError(f"Cannot use {subject}: {first['msg'].removeprefix('Value error, ')}.") from None

    @classmethod
    def _from_text(cls, key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[key].annotation
        options = (annotation, *get_args(annotation))
        if type(None) in options and value.lower() in ("none", "null"):
            return None
        if any(get_origin(option) is tuple for option in options):
            return [item.strip() for item in value.strip("[]()").split(",")]
        return value

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields as JSON values."""
        return self.model_dump(mode="json")

    def non_defaults(self) -> dict[str, Any]:
        """Returns the fields that are not at their default, so that adding a field changes no identity."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def changes_from(self, other: Self) -> dict[str, Any]:
        """Returns the fields that differ from `other`'s, as JSON values."""
        before = other.to_dict()
        return {key: value for key, value in self.to_dict().items() if value != before[key]}
