"""The store: immutable safetensors shards and a JSON manifest. See docs/cache-format.md."""

from caches.digests import digest
from caches.manifest import CacheError, Manifest, read_manifest
from caches.reader import Entries, Store
from caches.shards import Block
from caches.writer import ShardWriter, Transaction

__all__ = [
    "Block",
    "CacheError",
    "Entries",
    "Manifest",
    "ShardWriter",
    "Store",
    "Transaction",
    "digest",
    "read_manifest",
]
