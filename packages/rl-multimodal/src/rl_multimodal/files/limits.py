"""What one row's media may take together. A short row can name a large file any number of times."""

from dataclasses import replace

from rl_core.data.config import MediaConfig
from rl_core.errors import InputError
from rl_multimodal.files.sources import Source


class RowBudget:
    def __init__(self, config: MediaConfig) -> None:
        self.config = config
        self._pixels = self._file_bytes = self._kept_bytes = 0

    def read(self, source: Source) -> Source:
        """The source with its file's bytes in place of the address."""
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

    def keep(self, size_bytes: int) -> None:
        """Of a medium in its form for the dock."""
        self._kept_bytes += size_bytes
        self._check_bytes(self._kept_bytes)

    def _check_bytes(self, total: int) -> None:
        if total > self.config.limit_bytes:
            raise InputError(
                "with it, the row's media take more than "
                f"data.media.limit_bytes ({self.config.limit_bytes:,})"
            )
