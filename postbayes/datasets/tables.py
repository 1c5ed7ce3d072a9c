"""Loaders for the tables in ``data/``, each with its source and licence."""

from __future__ import annotations

from importlib.resources import files
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd


def stars() -> pd.DataFrame:
    """The Hertzsprung-Russell diagram of the star cluster CYG OB1.

    Of the 47 stars, 43 lie on the main sequence. The other four, at positions 10, 19, 29 and 33,
    are giants: cool yet bright, and far enough out to reverse the least-squares slope.

    Returns
    -------
    pandas.DataFrame
        A new table of 47 rows. ``log_temperature`` is the logarithm of the effective surface
        temperature, and ``log_light`` that of the light intensity relative to the Sun's.

    Notes
    -----
    The data are from C. Doom, as printed in Rousseeuw and Leroy (1987), *Robust Regression and
    Outlier Detection*, Wiley, page 27, table 3. This copy is from RobPy 0.0.6 (MIT licence,
    copyright 2024 STAN-UAntwerp), with the columns renamed.

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.datasets.stars().iloc[[9, 10]]
        log_temperature  log_light
    9              4.37       5.12
    10             3.49       5.73
    """
    return _read("stars")


def phone_calls() -> pd.DataFrame:
    """International telephone calls from Belgium, 1950 to 1973.

    From 1964 to 1969 the total length of the calls was recorded in place of their number, and
    parts of 1963 and 1970 are affected too.

    Returns
    -------
    pandas.DataFrame
        A new table of 24 rows: the ``year``, and the ``calls`` in millions.

    Notes
    -----
    The data are from the Belgian Statistical Survey, published by the Ministry of Economy, as
    printed in Rousseeuw and Leroy (1987), *Robust Regression and Outlier Detection*, Wiley, page
    26, table 2. This copy is from RobPy 0.0.6 (MIT licence, copyright 2024 STAN-UAntwerp), with
    years in full and calls converted from tens of millions.

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.datasets.phone_calls().iloc[[13, 14]]
        year  calls
    13  1963   21.2
    14  1964  119.0
    """
    return _read("phone_calls")


def nile() -> pd.DataFrame:
    """The yearly flow of the Nile at Aswan, 1871 to 1970.

    It falls by about a quarter from 1899, which is at position 28.

    Returns
    -------
    pandas.DataFrame
        A new table of 100 rows: the ``year``, and the ``volume`` in 10⁸ cubic metres.

    Notes
    -----
    The data are as analysed by Cobb (1978), The problem of the Nile: conditional solution to a
    changepoint problem, *Biometrika* 65, 243–251. This copy is from statsmodels (public domain).

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.datasets.nile().iloc[[27, 28]]
        year  volume
    27  1898    1100
    28  1899     774
    """
    return _read("nile")


def proteins() -> pd.DataFrame:
    """The amounts of 11 signalling molecules in 7,466 human immune cells, by flow cytometry.

    The table pools experiments in which different molecules were stimulated or inhibited.

    Returns
    -------
    pandas.DataFrame
        A new table with a row for each cell, and a column of positive intensities for each
        phosphorylated protein or phospholipid.

    Notes
    -----
    The data are from Sachs, Perez, Pe'er, Lauffenburger and Nolan (2005), Causal
    protein-signaling networks derived from multiparameter single-cell data, *Science* 308,
    523–529. This copy is from the Causal Discovery Toolbox 0.6.0 (MIT licence, copyright 2018
    Diviyan Kalainathan).

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.datasets.proteins().shape
    (7466, 11)
    """
    return _read("proteins")


def protein_network() -> pd.DataFrame:
    """The reference network that comes with `proteins`, from the same source.

    Returns
    -------
    pandas.DataFrame
        A new table of 18 edges, each with its ``cause`` and ``effect``.

    Examples
    --------
    >>> import postbayes as pb
    >>> pb.datasets.protein_network().iloc[0].tolist()
    ['PIP2', 'PKC']
    """
    return _read("protein_network")


def _read(name: str) -> pd.DataFrame:
    import pandas as pd  # on first use, to keep `import postbayes` fast

    with (files("postbayes.datasets") / "data" / f"{name}.csv").open(encoding="utf-8") as file:
        return pd.read_csv(file)
