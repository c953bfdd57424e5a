"""The store: immutable safetensors shards and a JSON manifest. See docs/cache-format.md."""

from caches.digests import digest
from caches.errors import CacheError
from caches.inventory import Inventory, Needs
from caches.manifest import Manifest, read_manifest
from caches.reader import Entries, Store
from caches.shards import Block
from caches.transaction import Transaction
from caches.writer import ShardWriter

__all__ = [
    "Block",
    "CacheError",
    "Entries",
    "Inventory",
    "Manifest",
    "Needs",
    "ShardWriter",
    "Store",
    "Transaction",
    "digest",
    "read_manifest",
]
