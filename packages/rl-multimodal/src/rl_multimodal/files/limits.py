"""Limits on the total size of one row's media."""

from dataclasses import replace

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal.files.sources import Source


class RowBudget:
    """Limits the total size of one row's media. A short row can name a large file any number of times."""

    def __init__(self, config: MediaConfig) -> None:
        self.config = config
        self._pixels = self._file_bytes = self._stored_bytes = 0

    def read(self, source: Source) -> Source:
        """Read the source's file, and return the source with the bytes in place of the path or URL."""
        data = source.read(self.config)
        self._file_bytes += len(data)
        self._check_bytes(self._file_bytes)
        return replace(source, content=data)

    def add_pixels(self, pixels: float) -> None:
        self._pixels += round(pixels)
        if self._pixels > self.config.limit_row_pixels:
            raise InputError(
                f"with it, the row's media have {self._pixels:,} pixels, "
                f"more than data.media.limit_row_pixels ({self.config.limit_row_pixels:,})"
            )

    def add_stored_bytes(self, size_bytes: int) -> None:
        """Count the size of a medium as the dock stores it."""
        self._stored_bytes += size_bytes
        self._check_bytes(self._stored_bytes)

    def _check_bytes(self, total: int) -> None:
        if total > self.config.limit_bytes:
            raise InputError(
                "with it, the row's media take more than "
                f"data.media.limit_bytes ({self.config.limit_bytes:,})"
            )
