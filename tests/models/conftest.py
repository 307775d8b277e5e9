from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import canvasanneal as ca
from tests.models.checkpoints import AUTOREGRESSIVE, reference_logits, write_checkpoint


@dataclass
class Checkpoint:
    family: str
    folder: Path
    reference: torch.nn.Module

    def load(self, **options):
        return ca.load_model(self.folder, convert=self.family in AUTOREGRESSIVE, **options)

    def logits(self, ids):
        return reference_logits(self.reference, self.family, ids)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives each family's checkpoint, written once. Tests must not change it."""
    written = {}

    def get(family):
        if family not in written:
            folder = tmp_path_factory.mktemp(family)
            written[family] = Checkpoint(family, folder, write_checkpoint(folder, family, shards=3))
        return written[family]

    return get
