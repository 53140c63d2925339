from pathlib import Path

from support import ROOT

MAX_FILES = 14


def test_no_folder_of_the_package_is_crowded():
    tops = ("narrowcast", "module_inject", "op_builder", "ops")
    folders = {path.parent for top in tops for path in Path(ROOT, top).rglob("*.py")}
    counts = {str(folder.relative_to(ROOT)): len(list(folder.glob("*.py"))) for folder in folders}
    assert set(tops) <= set(counts)
    assert {folder: count for folder, count in counts.items() if count > MAX_FILES} == {}
