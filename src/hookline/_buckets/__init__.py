"""Object storage: `s3://` paths, and requests that end in the right bytes or a clear error."""

from hookline._buckets.cell import ObjectCell
from hookline._buckets.path import BucketPath, Entry
from hookline._buckets.requests import side_by_side

__all__ = ["BucketPath", "Entry", "ObjectCell", "side_by_side"]
