from flwr.common.constant import FAB_INCLUDE_PATTERNS

from tests.toys import ROOT


def test_a_flower_app_bundle_keeps_every_file_that_the_package_reads():
    kept = {file for pattern in FAB_INCLUDE_PATTERNS for file in (ROOT / "fedalign").glob(pattern.lstrip("/"))}
    files = {file for file in (ROOT / "fedalign").rglob("[!.]*") if file.is_file() and file.suffix != ".pyc"}
    assert {file.name for file in files - kept} == {"py.typed"}
