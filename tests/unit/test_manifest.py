"""A manifest that has changed is never believed."""

import json

import pytest

from nonuniform.checkpoint.format import (
    CHECKSUM,
    MANIFEST,
    DamagedCheckpointError,
    FileRecord,
    Manifest,
    Progress,
    TensorRecord,
    checkpoint_folder,
    newest_checkpoint,
    publish,
    read_manifest,
)
from nonuniform.errors import InputError


def write(run, step, **fields):
    (staging := run / "checkpoints" / ".partial").mkdir(parents=True)
    (file := staging / "rank-00000.safetensors").write_bytes(b"units")
    manifest = Manifest(
        progress=Progress(step=step, samples=7 * step, extra={"lr": 3e-4, "name": "größe", "seed": 2**70}),
        tensors={"weight": TensorRecord(units="rows", shape=[4, 2])},
        files={file.name: FileRecord.of(file)},
        **fields,
    )
    publish(staging, folder := checkpoint_folder(run, step), manifest)
    return folder, manifest


def test_no_changed_byte_gives_another_manifest(tmp_path):
    folder, manifest = write(tmp_path, 12)
    assert read_manifest(folder) == manifest
    text = (folder / MANIFEST).read_bytes()
    for at in range(len(text)):
        (folder / MANIFEST).write_bytes(text[:at] + bytes([text[at] ^ 1]) + text[at + 1 :])
        with pytest.raises(DamagedCheckpointError, match=MANIFEST):
            read_manifest(folder)


def test_a_changed_version_is_damage_and_a_newer_one_is_refused(tmp_path):
    older, _ = write(tmp_path, 1)
    path = write(tmp_path, 2)[0] / MANIFEST
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 7'))
    found, _, (damage,) = newest_checkpoint(tmp_path)
    assert found == older and str(path) in damage
    write(tmp_path, 3, format_version=3)
    with pytest.raises(InputError, match=r"has format version 3.*upgrade"):
        newest_checkpoint(tmp_path)


def test_spacing_and_the_order_of_keys_do_not_count(tmp_path):
    folder, manifest = write(tmp_path, 1)
    (folder / MANIFEST).write_text(json.dumps(json.loads((folder / MANIFEST).read_bytes()), sort_keys=True))
    assert read_manifest(folder) == manifest


def test_a_manifest_from_before_checksums_opens_if_it_is_of_its_folders_step(tmp_path):
    folder, manifest = write(tmp_path, 12)
    text = manifest.model_dump_json(indent=1)
    assert CHECKSUM not in text
    (folder / MANIFEST).write_bytes(text.encode())
    assert read_manifest(folder) == manifest
    (folder / MANIFEST).write_bytes(text.replace('"step": 12', '"step": 13').encode())
    with pytest.raises(DamagedCheckpointError, match="step 13"):
        read_manifest(folder)
