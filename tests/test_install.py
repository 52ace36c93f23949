"""The package works when it is installed as the manual says, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, run

pytestmark = pytest.mark.slow

# The dependencies are this environment's, since DALI alone would be a download of 400 MB.
OFFLINE = ["--no-build-isolation", "--no-index", "--quiet"]


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit, without what git ignores."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "repository" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "repository" / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=all"]):
        run([*git, *arguments], cwd=tmp_path / "repository")
    return tmp_path / "repository"


def install_and_try(requirement, folder):
    def outside(*command):
        return run(command, cwd=folder, PYTHONPATH="", XDG_CACHE_HOME=str(folder / "cache")).stdout

    outside(sys.executable, "-m", "venv", "--without-pip", "venv")
    [site] = folder.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    outside("venv/bin/python", "-m", "pip", "install", *OFFLINE, requirement)
    imported_from = outside(
        "venv/bin/python", "-c", "import dali_cosmo; print(dali_cosmo.__file__)"
    )
    assert imported_from == f"{site}/dali_cosmo/__init__.py\n"
    assert sources_in(site) == sources_in(ROOT)
    assert "equal to h5py and NumPy's result" in outside("venv/bin/dali-cosmo", "demo")


def sources_in(folder):
    sources = (path for path in folder.glob("dali_cosmo/**/*") if path.suffix in (".py", ".typed"))
    return {path.relative_to(folder) for path in sources}


def test_from_a_wheel(repository, tmp_path):
    run([sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", repository], cwd=tmp_path)
    shutil.rmtree(repository)
    [wheel] = tmp_path.glob("*.whl")
    install_and_try(wheel, tmp_path)


def test_from_a_git_url(repository, tmp_path):
    install_and_try(f"dali-cosmo[torch] @ git+file://localhost{repository}", tmp_path)
