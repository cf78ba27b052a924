"""What a pack keeps of each image besides its class: its targets, its further columns and its group."""

from dataclasses import replace
from pathlib import Path

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.formats.archives import PACK_MANIFEST, shard_index_path
from hvdtrain.data.formats.columns import Column, Samples, as_list
from hvdtrain.data.formats.labels import from_value
from hvdtrain.data.formats.reading import Request
from hvdtrain.data.formats.scanning import Entry
from hvdtrain.errors import UserError
from hvdtrain.files import read_json

ANNOTATIONS = "annotations"  # in the manifest, what kinds there are; in a shard's index, those of each sample


def attach(request: Request, samples: Samples, shards: list[Path], entries: list[Entry]) -> Samples:
    manifest = read_json(shards[0].parent / PACK_MANIFEST)
    if not (kinds := manifest.get(ANNOTATIONS)):
        if request.task != CLASSIFICATION and manifest:
            raise UserError(f"{shards[0].parent} was packed with classes. Pack it again with --task {request.task}.")
        return samples
    if request.task != kinds["task"]:
        raise UserError(f"{shards[0].parent} was packed for --task {kinds['task']}. Pass that flag.")
    by_name = {name: annotation for shard in shards for name, annotation in _of_shard(shard).items()}
    annotations = [by_name[entry.name] for entry in entries]
    columns = {
        heading: Column.of(from_value(each["columns"][heading]) for each in annotations)
        for heading in request.extra_headings
        if heading in kinds["columns"]
    }
    samples = replace(samples, columns=columns)
    if kinds["groups"]:
        samples = replace(samples, groups=Column.of(each["group"] for each in annotations))
    if not kinds["targets"]:
        return samples
    labels = Column.of(as_list(each["targets"]) for each in annotations)
    return replace(samples, labels=labels, label_names=manifest["classes"], has_lists=True)


def _of_shard(shard: Path) -> dict[str, dict]:
    listed = read_json(shard_index_path(shard))
    if ANNOTATIONS not in listed or listed["bytes"] != shard.stat().st_size:
        raise UserError(f"{shard_index_path(shard)} is missing or is not that of {shard.name}. Copy or pack it again.")
    return dict(zip((name for name, *_ in listed["samples"]), listed[ANNOTATIONS], strict=True))
