"""Checkpoints in PyTorch's pickled format."""

import zipfile

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import copy


def as_pickle(checkpoint, folder, name="model.safetensors", new="pytorch_model.bin"):
    folder = copy(checkpoint, folder)
    torch.save(load_file(checkpoint / name), folder / new)
    (folder / name).unlink()
    return folder


def rewritten(path, member, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith(member) else data)
