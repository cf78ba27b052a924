"""The manual's links lead somewhere, and its guides work as they are written.

A guide's code blocks run in order, in a folder with tiny data under the names that the guides use. A block whose first
line is `# NAME.ext` is saved as that file. A block that cannot run here has `<!-- not run: REASON -->` above it.
The one substitution is that the folder has its own copies of two recipes, which need no download and train briefly.
"""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import PROJECT, run, summary
from tests.support.tasks import rows_of

DOCS = PROJECT / "docs"
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
BLOCK = re.compile(r"^(?P<not_run><!-- not run: .+ -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.MULTILINE)
TABLES = {
    "lesions": {"path": "path", "label": "brightest", "patient": "patient", "split": "split"},
    "xrays": {"path": "path", "mass": "red", "nodule": "green", "edema": "blue"},
    "bones": {"path": "path", "age": "grams"},
}


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_resolves():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose(page))]
    assert links
    assert not [f"{page.relative_to(PROJECT)}: {link}" for page, link in links if not resolves(page, link)]


def write_tiny_recipe(name, **changes):
    recipe = yaml.safe_load((PROJECT / "configs" / name).read_text())
    Path(name).write_text(yaml.safe_dump(recipe | {"threads": 1, "batch_size": 16} | changes))


def write_labels(folder, table, columns):
    shutil.copytree(table.parent / "images", folder / "images")
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *([row[name] for name in columns.values()] for row in rows_of(table))])


@pytest.fixture
def readers_folder(digits, photos, table):
    write_tiny_recipe("mnist.yaml", data_dir=str(digits), epochs=1, global_batch_size=32)
    model = "tests.support.models:convolutional"
    write_tiny_recipe("finetune.yaml", pretrained=None, model=model, image_size=16, epochs=2)
    shutil.copytree(photos, "photos")
    shutil.copytree(min((photos / "val").iterdir()), "more-photos")
    shutil.copy(min(Path("more-photos").iterdir()), "photo.jpg")
    for name, columns in TABLES.items():
        write_labels(Path(name), table, columns)


def commands(code):
    return [words for line in code.replace("\\\n", " ").splitlines() if (words := shlex.split(line, comments=True))]


def follow(guide, hvdtrain, submit=None):
    for block in BLOCK.finditer((DOCS / guide).read_text()):
        if block["not_run"]:
            continue
        if file := re.match(r"# (\w+\.\w+)\n", block["code"]):
            Path(file[1]).write_text(block["code"])
        elif block["language"] == "python":
            exec(block["code"], {"__name__": "__main__"})
        elif block["language"] == "bash":
            for words in commands(block["code"]):
                if words[:2] == ["hvdtrain", "submit"] and "--dry-run" not in words:
                    submit(*words)
                elif words[0] == "hvdtrain":
                    hvdtrain(*words[1:])
                else:
                    run(*words)
        else:
            assert block["language"] == "text", f"{guide} has a block that is neither run nor marked:\n{block[0]}"


@pytest.mark.ci
@pytest.mark.usefixtures("readers_folder")
class TestGuides:
    def test_first_run(self, hvdtrain):
        follow("first-run.md", hvdtrain)
        assert summary("runs/second")["checksum"] == summary("runs/first")["checksum"]
        assert summary("runs/two-ranks")["world_size"] == 2

    def test_your_data(self, hvdtrain):
        follow("your-data.md", hvdtrain)
        assert len(rows_of("answers.csv")) == 6
        assert summary("runs/lesions")["val_split"] == "test"

    def test_cluster(self, hvdtrain, cluster):
        def submit(*words):
            cluster.finish(re.search(r"Submitted Slurm job (\d+)", cluster(*words))[1])

        follow("cluster.md", hvdtrain, submit)
        assert summary("runs/exp")["status"] == "finished"

    def test_your_code(self, hvdtrain):
        follow("your-code.md", hvdtrain)
        assert summary("runs/focal")["best_by"] == "val_kappa"
        assert summary("runs/python")["status"] == summary("runs/loop")["status"] == "finished"

    def test_results(self, hvdtrain):
        follow("results.md", hvdtrain)
        for name in ("suspects.csv", "folds.html", "results.tex", "report.html", "model.onnx", "outputs.npz"):
            assert Path(name).stat().st_size
