import os
import shutil
import subprocess
from pathlib import Path

import pytest

# It installs nothing, and fetches from a git URL as uv does.
UV = """#!/usr/bin/env bash
set -e
last=${!#}
if [ "$1" = venv ]; then
    mkdir -p "$last/bin" && echo "python() { :; }" > "$last/bin/activate"
elif [[ $last = git+* ]]; then
    git init --quiet "$FETCHED"
    git -C "$FETCHED" fetch --quiet "${last#git+}" +HEAD:refs/remotes/origin/HEAD
    git -C "$FETCHED" checkout --quiet refs/remotes/origin/HEAD
fi
"""


@pytest.mark.skipif(os.name != "posix" or not shutil.which("git"), reason="It needs bash and git.")
def test_the_release_check_installs_from_a_shallow_clone(tmp_path):
    def git(*arguments):
        author = "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"
        subprocess.run(["git", *author, *arguments], cwd=tmp_path, check=True)

    (tmp_path / "full/.ci").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / ".ci/release", tmp_path / "full/.ci")
    git("init", "full")
    git("-C", "full", "add", ".")
    for message in "first", "second":
        git("-C", "full", "commit", "--allow-empty", "--message", message)
    git("clone", "--depth", "1", (tmp_path / "full").as_uri(), "shallow")
    (tmp_path / "uv").write_text(UV)
    (tmp_path / "uv").chmod(0o755)

    added = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "FETCHED": str(tmp_path / "fetched")}
    command = ["bash", "shallow/.ci/release", "install"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | added, check=True)
    assert (tmp_path / "fetched/.ci/release").exists()
