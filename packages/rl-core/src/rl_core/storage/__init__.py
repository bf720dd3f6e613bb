"""Files by URL: remote storage through fsspec, and this machine's cache of it."""
