"""The versions of stored records, and their migration. docs/formats.md lists the formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import CorruptDataError, PipelineError

Record = dict[str, Any]


class NewerFormatError(PipelineError):
    """A record was written by a later release, and must be neither read nor replaced."""


@dataclass(frozen=True)
class StoredFormat:
    """The format of one record type. Appending a migration increments its version."""

    name: str
    migrations: Sequence[Callable[[Record], Record]] = ()
    """Item i converts version i + 1 to i + 2. Neither record has the `version` key."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def add_version(self, record: Mapping[str, Any]) -> Record:
        return {"version": self.version, **record}

    def check_version(self, content: object) -> int:
        """Return the record's version, which is 1 if it has no `version` key.

        Raises:
            CorruptDataError: If `content` is not a mapping with a positive integer version.
            NewerFormatError: If the version of `content` is greater than `self.version`.
        """
        if not isinstance(content, dict):
            raise CorruptDataError(
                f"invalid {self.name} record: expected a mapping, got {type(content).__name__}"
            )
        version = content.get("version", 1)
        if type(version) is not int or version < 1:
            raise CorruptDataError(
                f"invalid {self.name} format version: expected a positive integer, got {version!r}"
            )
        if version > self.version:
            raise NewerFormatError(
                f"unsupported {self.name} format {version}: the maximum supported version is "
                f"{self.version}. Upgrade pipeline."
            )
        return version

    def upgrade_record(self, content: Any) -> Record:
        """Return the record in the current version's layout, without its `version` key."""
        version = self.check_version(content)
        record = {key: value for key, value in content.items() if key != "version"}
        for source_version, migrate in enumerate(self.migrations[version - 1 :], version):
            try:
                record = migrate(record)
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise CorruptDataError(
                    f"invalid {self.name} record of format {source_version}: {error!r}"
                ) from error
        return record
