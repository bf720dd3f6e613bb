"""Listing, reading and writing at a URL, with errors that name their cause and never a credential."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rl_core.errors import InputError, RunError, how_to_install


class _Kind(NamedTuple):
    has_buckets: bool
    """Such a store has no folders, and shows an object only once it is whole."""
    to_install: str = ""
    credentials: str = "Check the permissions"


_KINDS = {
    "s3": _Kind(
        True,
        f"s3:// needs s3fs. {how_to_install('rl-core[s3]')}",
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, for a user who has access",
    ),
    "gs": _Kind(
        True,
        f"gs:// needs gcsfs. {how_to_install('rl-core[gs]')}",
        "Set GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login",
    ),
    "hdfs": _Kind(
        False,
        "hdfs:// needs pyarrow, Java and Hadoop's libhdfs. Set JAVA_HOME, HADOOP_HOME and CLASSPATH",
        "Set HADOOP_USER_NAME, or get a Kerberos ticket with kinit",
    ),
    "file": _Kind(False),
}
# A user and password, though not a host and port; a user of a bucket; or a query, as in a signed URL.
_CREDENTIALS = re.compile(r"://[^/:@]*:(?!\d+(/|$)).*@|^(s3|gs)://[^/]*@|\?[\w-]+=")
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
_THREADS = 8


class NotFound(InputError):
    """The storage answered that there is no such file or folder."""


class Version(NamedTuple):
    """What tells one content of a file from another, without reading it."""

    size: int
    tag: str


def is_url(path: object) -> bool:
    """Whether this names a place in remote storage. `hf://` is the Hub's, which has its own cache."""
    return isinstance(path, str) and "://" in path and not path.startswith("hf://")


def check_url(url: str, key: str) -> None:
    if _CREDENTIALS.search(url):
        raise InputError(
            f"{key}: the URL seems to hold credentials or options, which would be stored with the run. Give"
            " only the place, as in s3://BUCKET/PATH, and the rest in the environment"
        )
    scheme, _, rest = url.partition("://")
    if scheme not in _KINDS:
        known = ", ".join(f"{name}://" for name in _KINDS)
        raise InputError(f"{key}: {scheme:.20}:// cannot be read or written; these can: {known}")
    if _KINDS[scheme].has_buckets and not rest.partition("/")[0]:
        raise InputError(f"{key}: {url} names no bucket. Write it as {scheme}://BUCKET/PATH")
    if scheme == "file" and not rest.startswith("/"):  # fsspec would take it from the working directory
        raise InputError(f"{key}: {url} names no absolute path. Write it as file:///PATH, with three slashes")
    if ".." in rest.split("/"):
        raise InputError(f"{key}: write {url} without ..")


def in_parallel(transfer: Callable[[str], object], names: Iterable[str]) -> None:
    """The first failure is raised, and cancels the transfers that have not begun."""
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(transfer, names))


class Remote:
    """A file or folder at a URL. A `name` is a path below it, and the empty name is itself."""

    def __init__(self, url: str, key: str) -> None:
        """`key` is the setting or option that errors name."""
        check_url(url, key)
        self.key = key
        self.scheme, _, rest = url.partition("://")
        self.host, _, path = rest.partition("/")
        self.path = "/".join(part for part in path.split("/") if part not in ("", "."))
        self.root_url = f"{self.scheme}://{self.host}/"
        self.url = (self.root_url + self.path).removesuffix("/")
        self._kind = _KINDS[self.scheme]
        from fsspec.core import url_to_fs

        self._fs: Any = None
        with self._reporting("open", ""):
            self._fs, root = url_to_fs(self.root_url, use_listings_cache=False)
        self._root: str = root.rstrip("/")

    def version(self, name: str = "") -> Version | None:
        """None for a folder."""
        with self._reporting("read", name):
            info = self._fs.info(self._place(name))
        return _version(info) if info["type"] == "file" else None

    def files(self, folder: str = "", depth: int | None = None) -> dict[str, Version]:
        """The files to that depth, by their names. A folder that is not there has none.

        fsspec's own `find` and `glob` would take a folder that fails to list for an empty one.
        """
        place, found = self._place(folder), {}
        entries = []
        with suppress(NotFound), self._reporting("list", folder):
            entries = self._fs.ls(place or "/", detail=True)
        for entry in entries:
            parent, _, last = entry["name"].rstrip("/").rpartition("/")
            if parent != place or last in ("", ".", ".."):  # such as the object that marks a folder
                continue
            name = f"{folder}/{last}".lstrip("/")
            if entry.get("islink"):  # a listing describes the link, and `version` what it leads to
                try:
                    with self._reporting("list", name):
                        entry = self._fs.info(self._place(name))
                except NotFound:
                    continue
            if entry["type"] != "directory":
                found[name] = _version(entry)
            elif depth != 1:
                found |= self.files(name, depth and depth - 1)
        return dict(sorted(found.items()))

    def read(self, name: str) -> bytes:
        with self._reporting("read", name):
            return bytes(self._fs.cat_file(self._place(name)))

    def download(self, name: str, to: Path) -> None:
        with self._reporting("read", name):
            self._fs.get_file(self._place(name), str(to))

    def write(self, name: str, content: bytes) -> None:
        with self._replacing(name) as place:
            self._fs.pipe_file(place, content)

    def upload(self, file: Path, name: str) -> None:
        with self._replacing(name) as place:
            self._fs.put_file(str(file), place)

    def delete(self, name: str) -> None:
        with suppress(NotFound), self._reporting("delete", name):
            self._fs.rm_file(self._place(name))
        if not self._kind.has_buckets:
            with suppress(NotFound), self._reporting("delete", name):
                self._fs.rm_file(self._partial(name))

    def remove_emptied_folders(self, deleted: Iterable[str]) -> None:
        """Those that held these files, and now hold nothing."""
        folders = {str(folder) for name in deleted for folder in Path(name).parents[:-1]}
        for folder in sorted(() if self._kind.has_buckets else folders, reverse=True):
            with suppress(NotFound), self._reporting("delete", folder):
                if not self._fs.ls(self._place(folder)):  # on HDFS, rmdir would delete what is in it
                    self._fs.rmdir(self._place(folder))

    def _place(self, name: str) -> str:
        return "/".join([self._root, *filter(None, (self.path, name))])

    def _partial(self, name: str) -> str:
        folder, _, last = self._place(name).rpartition("/")
        return f"{folder}/.{last}.partial"

    @contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield where to write, so that a reader finds the old content or the new one."""
        with self._reporting("write", name):
            if self._kind.has_buckets:
                yield self._place(name)
            else:
                self._fs.makedirs(self._place(name).rpartition("/")[0], exist_ok=True)
                yield self._partial(name)
                self._fs.mv(self._partial(name), self._place(name))

    @contextmanager
    def _reporting(self, action: str, name: str) -> Iterator[None]:
        """The library's own error is left out of tracebacks, since it may quote a credential."""
        url = f"{self.url}/{name}" if name else self.url
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            if self._lacks_bucket():
                raise InputError(f"{self.key}: the bucket {self.host} of {url} does not exist") from None
            raise NotFound(f"{self.key}: there is no file or folder {url}") from None
        except Exception as error:  # each driver raises its transport's errors as well as its own
            problem = f"{self.key}: cannot {action} {url}: {_cause(error)}"
            if self._fs is None:
                is_missing = isinstance(error, ImportError) or "Unable to load lib" in str(error)
                if is_missing:
                    raise InputError(f"{problem}. {self._kind.to_install}") from None
            else:
                self._fs.clear_instance_cache()  # so that a notebook's next try reads the environment anew
            if isinstance(error, PermissionError) or re.search("Credentials|Profile", type(error).__name__):
                raise InputError(f"{problem}. {self._kind.credentials}") from None
            raise RunError(problem) from None

    def _lacks_bucket(self) -> bool:
        try:
            if self._kind.has_buckets and self._fs:
                self._fs.info(self._root)
        except Exception as error:  # a user may have access to a part of the bucket only
            return isinstance(error, FileNotFoundError)
        return False


def _version(info: Mapping[str, Any]) -> Version:
    return Version(info["size"], str(info.get("ETag") or info.get("etag") or info.get("mtime")).strip('"'))


def _cause(error: Exception) -> str:
    text = str(error)
    for name in _SECRET_VARIABLES:
        if len(value := os.environ.get(name, "").strip()) >= 8:  # a shorter one would garble the message
            text = text.replace(value, f"${name}")
    text = re.sub(r"(?<=://)\S*@", "", text)  # an endpoint's user and password
    return text.strip().partition("\n")[0].rstrip(".") or type(error).__name__
