"""A bucket in memory, which etils sees through fsspec, and Orbax's arrays through TensorStore."""

import io
import socket

import fsspec
import tensorstore as ts
from etils.epath import backend
from orbax.checkpoint._src.path import gcs_utils


class Bucket(fsspec.AbstractFileSystem):
    """As with gcsfs, a folder exists only through its files, and a listing stays until a write."""

    protocol, cachable = "gs", False

    def __init__(self, store):
        super().__init__()
        self.store, self.listings = store, {}

    def keys(self):
        return [key.decode() for key in self.store.list().result()]

    def invalidate_cache(self, path=None):
        self.listings.clear()

    def ls(self, path, detail=True, **_):
        if (path := self._strip_protocol(path)) not in self.listings:
            below = (
                key.removeprefix(f"{path}/") for key in self.keys() if key.startswith(f"{path}/")
            )
            found = {rest.split("/")[0]: "directory" if "/" in rest else "file" for rest in below}
            self.listings[path] = [
                {"name": f"{path}/{name}", "type": kind, "size": 0} for name, kind in found.items()
            ]
        return [x if detail else x["name"] for x in self.listings[path]]

    def info(self, path, **_):
        path = self._strip_protocol(path)
        if (read := self.store.read(path).result()).state == "value":
            return {"name": path, "type": "file", "size": len(read.value)}
        if "/" in path and not self.ls(path):
            raise FileNotFoundError(path)
        return {"name": path, "type": "directory", "size": 0}

    def _open(self, path, mode="rb", **_):
        if "r" in mode:
            self.info(path)
            return io.BytesIO(self.store[path])
        bucket = self

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    bucket.store[path] = self.getvalue()
                    bucket.invalidate_cache()
                super().close()

        return Upload()

    def cp_file(self, source, target, **_):
        if self.isfile(source):
            self.pipe_file(target, self.cat_file(source))

    def rm_file(self, path):
        del self.store[self._strip_protocol(path)]
        self.invalidate_cache()


def mount(monkeypatch):
    """Every `gs://` path now leads to the bucket that is returned, and nothing can connect."""
    shared = ts.Context({"memory_key_value_store": {}})
    bucket = Bucket(ts.KvStore.open({"driver": "memory"}, context=shared).result())

    def in_memory(path):
        return {"driver": "memory", "path": str(path).removeprefix("gs://")}

    def sharing(function):
        def call(spec, *arguments, context=None, **options):
            assert not any(mark in str(spec) for mark in ("gs://", "'gcs")), spec
            own = context.spec.to_json() if context else {}
            return function(spec, *arguments, context=ts.Context(own, parent=shared), **options)

        return call

    def refuse(*arguments, **_):
        raise AssertionError(f"A connection was asked for: {arguments}")

    for name in ("_get_storage_client", "_get_storage_control_client", "cleanup_hns_folders"):
        monkeypatch.setattr(gcs_utils, name, refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", in_memory)
    monkeypatch.setattr(ts, "open", sharing(ts.open))
    monkeypatch.setattr(ts.KvStore, "open", sharing(ts.KvStore.open))
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: bucket)
    return bucket
