import warnings

import pytest

from fp8plan import versions
from fp8plan.errors import Fp8PlanWarning


def check_version(monkeypatch, package, installed):
    monkeypatch.setattr(versions.metadata, "version", lambda _: installed)
    versions.warn_if_untested.__wrapped__(package)


@pytest.mark.parametrize("package", versions.NEWEST_TESTED)
@pytest.mark.parametrize("template", ["{major}.{next_minor}.0", "{major}.{next_minor}.0.dev20270101+cu130", "100.0"])
def test_warn_if_untested_names_the_release_and_the_fix(monkeypatch, package, template):
    major, minor = versions.NEWEST_TESTED[package]
    installed = template.format(major=major, next_minor=minor + 1)
    with pytest.warns(Fp8PlanWarning) as caught:
        check_version(monkeypatch, package, installed)
    assert str(caught[0].message).startswith(f"{package} {installed} is newer than {major}.{minor}")
    assert f'"{package}<{major}.{minor + 1}"' in str(caught[0].message)


@pytest.mark.parametrize("installed", ["2.11.0+cu130", "{}.{}.9".format(*versions.NEWEST_TESTED["torch"])])
def test_warn_if_untested_accepts_tested_releases(monkeypatch, installed):
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_version(monkeypatch, "torch", installed)
    assert caught == []
