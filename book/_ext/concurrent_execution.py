"""Run the notebooks side by side, where MyST-NB would run them one after another.

A chapter spends most of its time compiling on one core, so this nearly halves a build on two.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.environment import BuildEnvironment
from sphinx.util import logging

MAX_KERNELS = 4
"""Each may need 1.5 GB."""

ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}
"""The kernels fill the cores, and BLAS's threads then spend their time waiting for each other."""

logger = logging.getLogger(__name__)


def take_over(app: Sphinx, config: Config) -> None:
    if config.nb_execution_mode != "force":
        return
    config.nb_execution_mode, executed = "off", {}

    def execute(path: Path) -> str:
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(notebook, timeout=config.nb_execution_timeout)
        try:
            client.execute(cwd=str(path.parent), env={**ONE_THREAD, **os.environ})
        except Exception as error:
            raise RuntimeError(f"{path.name} failed: {error}") from None
        logger.info("executed %s", path.name)
        return nbformat.writes(notebook)

    def execute_all(app: Sphinx, env: BuildEnvironment, docnames: list[str]) -> None:
        paths = {name: Path(env.doc2path(name)) for name in docnames}
        paths = {name: path for name, path in paths.items() if path.suffix == ".ipynb"}
        with ThreadPoolExecutor(min(MAX_KERNELS, os.cpu_count() or 1)) as pool:
            executed.update(zip(paths, pool.map(execute, paths.values()), strict=True))

    def substitute(app: Sphinx, docname: str, source: list[str]) -> None:
        source[0] = executed.pop(docname, source[0])

    app.connect("env-before-read-docs", execute_all)
    app.connect("source-read", substitute)


def setup(app: Sphinx) -> dict[str, bool]:
    app.connect("config-inited", take_over)
    return {"parallel_read_safe": True, "parallel_write_safe": True}
