"""A model hub in a folder, behind the two functions of huggingface_hub that the package calls."""

import shutil

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

from canvasanneal.models.shards import read_header


class Hub:
    """Each call of `commit` gives a new folder to fill, which becomes the newest revision of any id."""

    def __init__(self, root, monkeypatch):
        self.root, self.commits = root, []
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._download)
        monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", self._header)

    def commit(self):
        self.commits.append(f"{len(self.commits):040x}")
        return self.root / "remote" / self.commits[-1]

    def _download(self, repo_id, allow_patterns, revision=None):
        remote = self.root / "remote" / (revision or self.commits[-1])
        (snapshot := self.root / repo_id.replace("/", "--") / "snapshots" / remote.name).mkdir(
            parents=True, exist_ok=True
        )
        for name in filter_repo_objects(
            [file.name for file in remote.iterdir()], allow_patterns=allow_patterns
        ):
            if not (snapshot / name).exists():
                shutil.copy(remote / name, snapshot)
        return snapshot

    def _header(self, repo_id, filename, revision):
        return type("Header", (), {"tensors": read_header(self.root / "remote" / revision / filename)})
