"""Checks a mirror's URL, which is stored with the run's settings and printed in messages."""

import os
import re
import urllib.parse

from ppo_jax.errors import UsageError

EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "sftp": "sftp", "ssh": "sftp"}
_BUCKETS = ("s3", "s3a", "gs", "gcs")
# Before an @, these name a user or a container. In any other scheme, what stands there is a token.
_NAME_BEFORE_HOST = ("sftp", "ssh", "ftp", "smb", "hdfs", "webhdfs", "abfs", "abfss", "az", "wasb", "oci")


def holds_credential(url: str) -> bool:
    """Returns whether a URL has a password, a token or a query. It may be a chain, as `simplecache::s3://a`."""
    parts = re.split(r"::(?=\w+(?:://|::))", urllib.parse.unquote(url))
    return "?" in url or any(map(_part_holds_credential, parts))


def _part_holds_credential(url: str) -> bool:
    match = re.match(r"\s*(\w[\w+.-]+):/*(.*)", url, re.DOTALL)
    if not match or (scheme := match[1].lower()) == "file":
        return False
    if scheme in ("http", "https"):  # a token may have a slash in it
        return bool(re.search("[@#;]", match[2]))
    user, slash, _ = match[2].rpartition("@")[0].partition("/")
    return ":" in user or bool(user and not slash and scheme not in _NAME_BEFORE_HOST)


def check_url(url: str) -> None:
    """Refuses a URL that is mistyped or holds a credential. The message never repeats the latter."""
    if holds_credential(url):
        raise UsageError(
            "The mirror's URL holds a password, a token or a query, which would be stored with the run's "
            "settings. Give credentials in the environment, or in the cloud's own configuration files."
        )
    if not url.strip() or re.match(r"\w{2,}:(?!//|:)|[^/\\]+@[^/\\]+:|https?//", url):
        raise UsageError(
            "The mirror is not a URL. Write one such as s3://bucket/runs/a or sftp://me@host/runs/a."
        )
    if url.partition(":")[0] in _BUCKETS and not re.match(r"\w+://[^/]", url):
        raise UsageError("The mirror's URL names no bucket. Write one such as s3://bucket/runs/a.")


def place(url: str) -> str:
    """Returns one spelling for all that name the same mirror. That of a folder is its real path."""
    if "://" in (path := url.removeprefix("file://")):
        return url.rstrip("/")
    return os.path.realpath(os.path.expanduser(path))
